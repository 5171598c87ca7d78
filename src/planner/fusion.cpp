#include "planner/fusion.hpp"

#include <ranges>

namespace spotweld {
namespace {

Shape at_least_rank_one(const Shape& shape) { return shape.empty() ? Shape{1} : shape; }

Access broadcast(Access access, int rank) {
  const auto widen = [&](std::vector<int64_t>& steps) { steps.insert(steps.begin(), rank - length(steps), 0); };
  widen(access.strides);
  for (Guard& guard : access.guards) widen(guard.coordinate.steps);
  return access;
}

/// The program for some of a body's nodes.
class Emitter {
 public:
  Emitter(const Graph& graph, const Body& body, std::set<NodeId> live, int rank, int core_results,
          const Precision& precision) {
    // A view that is not loaded is of a value that is the same everywhere.
    const auto has_operands = [&](NodeId id) {
      return !body.loads.contains(id) && (is_pointwise(graph[id].op) || is_view(graph[id].op));
    };
    for (const NodeId id : body.computed | std::views::reverse) {
      if (live.contains(id) && has_operands(id)) live.insert(graph[id].args.begin(), graph[id].args.end());
    }

    program.core_results = core_results;
    for (const auto& [id, access] : body.loads) {
      if (!live.contains(id)) continue;
      registers[id] = program.registers();
      program.loads.push_back(broadcast(access, rank));
    }
    for (const Op source : {Op::Index, Op::Scalar, Op::Constant}) {
      for (const NodeId id : live) {
        if (graph[id].op == source) add_source(graph, id, rank);
      }
    }
    for (const NodeId id : live) {
      const Node& node = graph[id];
      is_wide |= node.dtype == DType::Float64;
      if (body.loads.contains(id)) continue;
      is_wide |= precision.computes_in_fp64(id);
      if (is_pointwise(node.op)) {
        Instruction instruction{.op = node.op, .dtype = node.dtype};
        for (int i = 0; i < length(node.args); ++i) instruction.args[i] = registers.at(node.args[i]);
        registers[id] = append(instruction);
      } else if (!registers.contains(id)) {
        registers[id] = is_view(node.op) ? registers.at(node.args[0]) : node.op == Op::Second ? 1 : 0;
      }
      if (precision.rounds(id)) registers[id] = append({.op = Op::Cast, .args = {registers[id]}, .dtype = node.dtype});
    }
  }

  Program program;
  std::map<NodeId, Register> registers;
  bool is_wide = false;

 private:
  void add_source(const Graph& graph, NodeId id, int rank) {
    const Node& node = graph[id];
    registers[id] = program.registers();
    if (node.op == Op::Index) {
      program.indices.push_back(node.as<Axes>()[0] + rank - length(node.shape));
    } else if (node.op == Op::Scalar) {
      program.scalars.push_back(
          static_cast<int>(std::ranges::lower_bound(graph.scalars(), id) - graph.scalars().begin()));
    } else {
      program.constants.push_back(node.number());
    }
  }

  Register append(const Instruction& instruction) {
    program.code.push_back(instruction);
    return program.registers() - 1;
  }
};

}  // namespace

Kernel emit(const Graph& graph, const Fusion& fusion, const Precision& precision) {
  Kernel kernel{
      .shape = at_least_rank_one(fusion.shape), .core = fusion.core, .direct = fusion.direct, .label = fusion.label};
  bool is_wide = fusion.core_node >= 0 && precision.computes_in_fp64(fusion.core_node);
  int core_results = fusion.core_node >= 0 && !std::holds_alternative<WeightGradient>(kernel.core) ? 1 : 0;
  if (auto* pooling = std::get_if<Pooling>(&kernel.core)) {
    const NodeId input = graph[fusion.core_node].args[0];
    Emitter prologue(graph, fusion.prologue, {input}, length(pooling->input), 0, precision);
    pooling->prologue = std::move(prologue.program);
    pooling->value = prologue.registers.at(input);
    is_wide |= prologue.is_wide;
    if (pooling->maximum) core_results = 2;
  }

  std::set<NodeId> roots;
  for (const Write& store : fusion.stores) roots.insert(store.value);
  for (const auto& [id, buffer] : fusion.reductions) roots.insert(graph[id].args[0]);
  Emitter body(graph, fusion.body, roots, length(kernel.shape), core_results, precision);
  for (const auto& [id, buffer, strides, offset] : fusion.stores) {
    kernel.stores.push_back({body.registers.at(id), buffer, strides, offset});
    is_wide |= precision.outgrows_fp32(id);
  }
  for (const auto& [id, buffer] : fusion.reductions) {
    kernel.reductions.push_back({graph[id].op, body.registers.at(graph[id].args[0]), buffer});
    is_wide |= precision.computes_in_fp64(id);
  }
  kernel.program = std::move(body.program);
  kernel.reduced = fusion.reduced.value_or(AxisRange{});
  kernel.real = is_wide || body.is_wide ? DType::Float64 : DType::Float32;
  return kernel;
}

}  // namespace spotweld
