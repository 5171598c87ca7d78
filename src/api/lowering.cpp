#include "api/lowering.hpp"

#include <set>

#include "base/check.hpp"

namespace spotweld::api {

Lowering::Lowering(std::span<const Record> records, std::vector<Layout> layouts) {
  lowered_.layouts = std::move(layouts);
  std::set<int> differentiated;
  for (const Record& record : records) {
    if (record.op == "gradient" && record.operands.size() > 1) differentiated.insert(record.operands[1]);
  }
  const std::vector<Preference> wanted = preferences(records);
  for (const Record& record : records) {
    const int id = length(values_);
    apply(record, wanted[id]);
    // Equal values and transposes share a node. A gradient must count the uses of just one, so that gets its own.
    core::Tensor& x = values_.back().tensor;
    if (x && differentiated.contains(id) && !record.operands.empty()) {
      x = lowered_.graph.add(Op::Copy, {x}, x->shape, x->dtype, to_number(id));
    }
  }
}

void Lowering::apply(const Record& record, Preference wanted) {
  const OpEntry& op = find_op(record.op);
  const int count = length(record.operands);
  check(op.operands < 0 ? count >= -op.operands : count == op.operands, "{}: expected {} operands, got {}", op.name,
        std::abs(op.operands), count);
  for (const auto& [key, attribute] : record.attributes) {
    check(contains(op.attributes, key) || contains(op.options, key), "{}: it has no attribute \"{}\"", op.name, key);
  }
  std::vector<Value> operands;
  operands.reserve(record.operands.size());
  for (const int id : record.operands) operands.push_back(value(id));
  lowered_.graph.set_label(record.label);
  values_.push_back(op.lower({record, operands, lowered_, wanted}));
}

const Value& Lowering::value(int id) const {
  check(has_value(id), "graph: operand {} is not an earlier tensor", id);
  return values_[id];
}

int format_version(std::span<const Record> records) {
  Lowering lowering;
  for (int id = 0; id < length(records); ++id) {
    const Record& record = records[id];
    const OpEntry& op = find_op(record.op);
    if (op.version > 1 || record.attributes.size() > op.attributes.size() ||
        length(record.operands) > std::abs(op.operands))
      return 2;
    lowering.apply(record);
    if (contains(op.attributes, "padding") && lowering.value(id).rank() != 4) return 2;  // Its windows have two axes.
  }
  return 1;
}

}  // namespace spotweld::api
