#!/bin/sh
# prebuildify can only call node-gyp. This takes its place, and builds into ./build/Release as node-gyp would.
exec node "$(dirname "$0")/../../dist/cli/main.js" build --out .
