// The composite of a training batch norm over several ranks. Its operands are those of a batch norm, then the count of
// all ranks' rows and the `Op::AllGather` that the statistics came from.
#pragma once

#include <vector>

#include "graph/ops.hpp"

namespace spotweld {

/// One for each of the first three operands. That of x includes what flows through every rank's statistics.
std::vector<Tensor> sync_norm_gradients(Tensor norm, Tensor g);

}  // namespace spotweld
