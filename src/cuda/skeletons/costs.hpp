// What the skeletons' cost models share, besides the traffic with memory.
#pragma once

#include "plan/plan.hpp"

namespace spotweld::cuda {

/// The time of things that overlap, though never perfectly: their 4-norm.
double overlapped(std::initializer_list<double> times);

/// Of a program beside tensor cores, which hide its special functions. In adds.
double arithmetic_cost(const Program& program);
/// Up to this, a thread can have several chunks' values under way without running out of registers.
constexpr double kLightArithmetic = 5.5;

/// About how many the GPU issues for one element, where nothing hides them.
double instructions(const Program& program);

}  // namespace spotweld::cuda
