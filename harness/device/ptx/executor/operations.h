// The table of what the executor can do. Python looks each operation up by its name.
#pragma once

#include <string>
#include <vector>

#include "program.h"

namespace ptx {

struct Step;

enum class Kind {
  COMPUTE,
  EFFECT,
  COLLECTIVE,  // It waits for the lanes that its last source names.
  BARRIER,     // Likewise, and then for the other warps.
  BRANCH,
  EXIT,
};

// How a result inherits two facts from its sources: being uninitialised, and the tensor that it points into.
enum class Flow {
  ANY,
  BITS,    // It is uninitialised only if all sources are, since a part of it may be all that is used.
  CHOICE,  // From the source that each lane chooses.
  SUM,
  DIFFERENCE,
  PRODUCT_AND_SUM,
};

using Act = void (*)(Step&);

struct Operation {
  Kind kind;
  Flow flow;
  Compute compute;
  Act act;
  std::string name;
};

inline std::vector<Operation> operations;

inline void define(const std::string& name, Flow flow, Compute compute) {
  operations.push_back({Kind::COMPUTE, flow, compute, nullptr, name});
}

inline void define(const std::string& name, Kind kind, Act act = nullptr) {
  operations.push_back({kind, Flow::ANY, nullptr, act, name});
}

}  // namespace ptx
