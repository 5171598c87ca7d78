#include "planner/group.hpp"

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
          const std::vector<bool>& stored) {
    const auto is_instruction = [&](NodeId id) { return !body.loads.contains(id) && is_pointwise(graph[id].op); };
    for (const NodeId id : body.computed | std::views::reverse) {
      if (live.contains(id) && is_instruction(id)) live.insert(graph[id].args.begin(), graph[id].args.end());
    }

    program.core_results = core_results;
    for (const auto& [id, access] : body.loads) {
      if (!live.contains(id)) continue;
      registers[id] = program.registers();
      program.loads.push_back(broadcast(access, rank));
    }
    for (const NodeId id : live) {
      if (registers.contains(id) || graph[id].op != Op::Constant) continue;
      registers[id] = program.registers();
      program.constants.push_back(graph[id].number());
    }
    for (const NodeId id : live) {
      const Node& node = graph[id];
      // fp32 holds every other type that is stored here.
      is_wide |= node.dtype == DType::Float64 || node.dtype == DType::Int64 ||
                 (node.dtype == DType::Int32 && node.op != Op::Second);
      if (body.loads.contains(id)) continue;
      if (is_instruction(id)) {
        Instruction instruction{.op = node.op, .dtype = node.dtype};
        for (int i = 0; i < length(node.args); ++i) instruction.args[i] = registers.at(node.args[i]);
        registers[id] = append(instruction);
      } else if (node.op != Op::Constant) {
        registers[id] = node.op == Op::Second ? 1 : 0;
      }
      if (stored[id] && is_float(node.dtype) && node.op != Op::Cast) {
        registers[id] = append({.op = Op::Cast, .args = {registers[id]}, .dtype = node.dtype});
      }
    }
  }

  Program program;
  std::map<NodeId, Register> registers;
  bool is_wide = false;

 private:
  Register append(const Instruction& instruction) {
    program.code.push_back(instruction);
    return program.registers() - 1;
  }
};

}  // namespace

Kernel emit(const Graph& graph, const Group& group, const std::vector<bool>& stored) {
  Kernel kernel{.shape = at_least_rank_one(group.shape), .core = group.core, .label = group.label};
  bool is_wide = group.core_node >= 0 && graph[group.core_node].dtype == DType::Float64;
  int core_results = group.core_node >= 0 && !std::holds_alternative<WeightGradient>(kernel.core) ? 1 : 0;
  if (auto* pooling = std::get_if<Pooling>(&kernel.core)) {
    const NodeId input = graph[group.core_node].args[0];
    Emitter prologue(graph, group.prologue, {input}, 4, 0, stored);
    pooling->prologue = std::move(prologue.program);
    pooling->value = prologue.registers.at(input);
    is_wide |= prologue.is_wide;
    if (pooling->maximum) core_results = 2;
  }

  std::set<NodeId> roots;
  for (const auto& [id, buffer] : group.stores) roots.insert(id);
  for (const auto& [id, buffer] : group.reductions) roots.insert(graph[id].args[0]);
  Emitter body(graph, group.body, roots, length(kernel.shape), core_results, stored);
  for (const auto& [id, buffer] : group.stores) kernel.stores.push_back({body.registers.at(id), buffer});
  for (const auto& [id, buffer] : group.reductions) {
    kernel.reductions.push_back({graph[id].op, body.registers.at(graph[id].args[0]), buffer});
  }
  kernel.program = std::move(body.program);
  kernel.reduced = group.reduced.value_or(AxisRange{});
  kernel.real = is_wide || body.is_wide ? DType::Float64 : DType::Float32;
  return kernel;
}

}  // namespace spotweld
