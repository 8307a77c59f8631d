#!/bin/sh
# conda-forge.sh FOLDER FILE PACKAGE...: installs packages into FOLDER, an absolute path, unless it has FILE already.
set -eu
folder=$1 file=$2
shift 2
[ -e "$folder/$file" ] || micromamba create --yes --quiet --prefix "$folder" --override-channels --channel conda-forge "$@"
