#include <sstream>

#include "core/fault.h"

namespace warpstep {
namespace {

std::string nameOf(LabelledLoss op) {
  std::istringstream names(memberNames(op));
  std::string name;
  for (int code = 0; code <= int(op); ++code) std::getline(names >> std::ws, name, ',');
  return name;
}

std::string describeCulprit(const FaultRecord& fault) {
  if (fault.position == 0) return "";
  const std::string group = fault.limit > 0 ? "parameters[" + std::to_string(fault.limit - 1) + "]." : "";
  return "; in the last, the first such gradient was " + group + "parameters[" + std::to_string(fault.position - 1) +
         "].grad";
}

}  // namespace

Error describe(const FaultRecord& fault) {
  const auto position = std::to_string(fault.position), value = std::to_string(fault.value),
             limit = std::to_string(fault.limit);
  switch (fault.kind) {
    case FaultKind::SigmoidLabel:
      return {"ERR_INVALID_LABEL", nameOf(fault.caller) + ": expected labels to be at most " + limit +
                                       " (the number of classes, for background), got " + value + " in row " +
                                       position};
    case FaultKind::SoftmaxLabel:
      return {"ERR_INVALID_LABEL", nameOf(fault.caller) + ": expected labels to be below " + limit +
                                       " (the number of classes), got " + value + " in row " + position};
    case FaultKind::Index:
      return {"ERR_INVALID_ARGUMENT",
              "indexSelect: expected indices to be in [0, " + limit + "), got " + value + " at position " + position};
    case FaultKind::AdamStep:
      return {"ERR_INVALID_ARGUMENT", "adamStep: expected step to be at least 1, got " + value};
    case FaultKind::BoxLabel:
      return {"ERR_INVALID_LABEL", "matchAnchors: expected labels to be below " + limit +
                                       " (the number of classes), got " + value + " in image " + position};
    case FaultKind::Diverged:
      break;
  }
  return {"ERR_DIVERGED", "step: " + value + " steps in a row were skipped because their gradients were not finite" +
                              describeCulprit(fault)};
}

}  // namespace warpstep
