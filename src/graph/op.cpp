#include "graph/op.hpp"

#include <algorithm>
#include <array>

namespace spotweld {
namespace {

constexpr int kCostOfAdd = 16;

struct Entry {
  std::string_view name;
  int arity = 0;
  Result result = Result::Common;
  int cost = 0;
  std::string_view formula;
};

#define SPOTWELD_TEXT(expanded) #expanded
#define SPOTWELD_POINTWISE_ENTRY(op, name, arity, result, cost, value, gradients) \
  Entry{name, arity, Result::result, cost, SPOTWELD_TEXT(value)},
#define SPOTWELD_OTHER_ENTRY(op, name) Entry{name},
constexpr std::array kOps{SPOTWELD_POINTWISE_OPS(SPOTWELD_POINTWISE_ENTRY)
                              Entry{"cast", 1, Result::Common, kCostOfAdd, "a"},
                          SPOTWELD_OTHER_OPS(SPOTWELD_OTHER_ENTRY)};

}  // namespace

std::string_view name(Op op) { return kOps[static_cast<int>(op)].name; }
int arity(Op pointwise) { return kOps[static_cast<int>(pointwise)].arity; }
Result result_of(Op pointwise) { return kOps[static_cast<int>(pointwise)].result; }
double cost_of(Op pointwise) { return kOps[static_cast<int>(pointwise)].cost / double{kCostOfAdd}; }
std::string_view formula(Op pointwise) { return kOps[static_cast<int>(pointwise)].formula; }

Op find_pointwise(std::string_view name) {
  return static_cast<Op>(std::ranges::find(kOps, name, &Entry::name) - kOps.begin());
}

}  // namespace spotweld
