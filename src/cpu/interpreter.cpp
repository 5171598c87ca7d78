#include "cpu/interpreter.hpp"

#include <math.h>  // NOLINT(modernize-deprecated-headers): the ops' formulas need the overloads without `std::`.

#include <algorithm>

#include "base/check.hpp"

namespace spotweld::cpu {
namespace {

template <int Arity, class T, class Formula>
void map(const Instruction& instruction, const T* const* registers, int64_t count, T* __restrict y, Formula formula) {
  const T* a = registers[instruction.args[0]];
  const T* b = registers[instruction.args[Arity > 1 ? 1 : 0]];
  const T* c = registers[instruction.args[Arity > 2 ? 2 : 0]];
  for (int64_t i = 0; i < count; ++i) y[i] = formula(a[i], b[i], c[i]);
}

template <class T>
void execute(const Instruction& instruction, const T* const* registers, int64_t count, T* y) {
  switch (instruction.op) {
#define SPOTWELD_CASE(op, name, arity, value, gradients) \
  case Op::op:                                           \
    return map<arity>(instruction, registers, count, y,  \
                      [](T a, [[maybe_unused]] T b, [[maybe_unused]] T c) -> T { return value; });
    SPOTWELD_POINTWISE_OPS(SPOTWELD_CASE)
#undef SPOTWELD_CASE
    case Op::Cast:
      return visit(instruction.dtype, [&]<class S>(S) {
        map<1>(instruction, registers, count, y, [](T a, T, T) { return decode<T>(encode<S>(a)); });
      });
    default:
      fail("cpu: {} is not a pointwise op", name(instruction.op));
  }
}

}  // namespace

template <class T>
Interpreter<T>::Interpreter(const Program& program, const Shape& shape, const Buffers& buffers)
    : program_(program),
      span_(std::min(kSpan, elements(shape))),
      storage_((program.registers() - program.first_load()) * span_),
      registers_(program.registers()) {
  for (const Access& access : program.loads) loaders_.emplace_back(access, shape, buffers);
  for (Register value = program.first_load(); value < program.registers(); ++value) registers_[value] = storage(value);
  Register next = program.first_constant();
  for (const double constant : program.constants) std::fill_n(storage(next++), span_, static_cast<T>(constant));
}

template <class T>
void Interpreter<T>::run(int64_t first, int64_t count) {
  Register next = program_.first_load();
  for (const Loader& loader : loaders_) loader.load(first, count, storage(next++));
  next = program_.first_instruction();
  for (const Instruction& instruction : program_.code) execute(instruction, registers_.data(), count, storage(next++));
}

template class Interpreter<float>;
template class Interpreter<double>;

}  // namespace spotweld::cpu
