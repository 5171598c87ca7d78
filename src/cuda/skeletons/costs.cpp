#include "cuda/skeletons/costs.hpp"

#include <cmath>

namespace spotweld::cuda {
namespace {

/// The table's costs leave out the special functions. Its formulas name them, so a new op needs no entry here.
double instructions_of(Op op) {
  const auto calls = [&](std::string_view function) { return formula(op).find(function) != std::string::npos; };
  const double plain = 1.3 * cost_of(op);
  if (calls("logistic")) return 4 + plain;
  if (calls("normal_")) return 16;
  if (calls("exp") || calls("erf") || calls("tanh")) return 28;
  return std::min(plain, 6.0);
}

}  // namespace

double overlapped(std::initializer_list<double> times) {
  double sum = 0;
  for (const double time : times) sum += time * time * time * time;
  return std::sqrt(std::sqrt(sum));
}

double arithmetic_cost(const Program& program) {
  double work = 0;
  for (const Instruction& instruction : program.code) work += cost_of(instruction.op);
  return work;
}

double instructions(const Program& program) {
  double count = 0;
  for (const Instruction& instruction : program.code) count += instructions_of(instruction.op);
  return count;
}

}  // namespace spotweld::cuda
