#include "cpu/interpreter.hpp"

#include <math.h>  // NOLINT(modernize-deprecated-headers): the ops' formulas need the overloads without `std::`.

#include <algorithm>

#include "base/check.hpp"

namespace spotweld::cpu {
namespace {

template <class Real>
Real logistic(Real x) {
  return 1 / (1 + exp(-x));
}

template <class Real>
Real normal_pdf(Real x) {
  return Real(0.3989422804014327) * exp(Real(-0.5) * x * x);
}

template <class Real>
Real normal_cdf(Real x) {
  return Real(0.5) + Real(0.5) * erf(x * Real(0.7071067811865476));
}

template <int Arity, class T, class Formula>
void map(const Instruction& instruction, const T* const* registers, int64_t count, T* __restrict y, Formula formula) {
  const T* a = registers[instruction.args[0]];
  const T* b = registers[instruction.args[Arity > 1 ? 1 : 0]];
  const T* c = registers[instruction.args[Arity > 2 ? 2 : 0]];
  for (int64_t i = 0; i < count; ++i) y[i] = formula(a[i], b[i], c[i]);
}

template <class Real>
void execute(const Instruction& instruction, const Real* const* registers, int64_t count, Real* y) {
  switch (instruction.op) {
#define SPOTWELD_CASE(op, name, arity, result, cost, value, gradients) \
  case Op::op:                                                         \
    return map<arity>(instruction, registers, count, y,                \
                      [](Real a, [[maybe_unused]] Real b, [[maybe_unused]] Real c) -> Real { return value; });
    SPOTWELD_POINTWISE_OPS(SPOTWELD_CASE)
#undef SPOTWELD_CASE
    case Op::Cast:
      return visit(instruction.dtype, [&]<class S>(S) {
        map<1>(instruction, registers, count, y, [](Real a, Real, Real) { return decode<Real>(encode<S>(a)); });
      });
    default:
      fail("cpu: {} is not a pointwise op", name(instruction.op));
  }
}

template <class T>
void fill_index(const Shape& shape, int axis, int64_t first, int64_t count, T* values) {
  const int64_t inner = product(shape, axis + 1, length(shape));
  for (int64_t done = 0; done < count;) {
    const int64_t run = std::min(count - done, inner - (first + done) % inner);
    std::fill_n(values + done, run, static_cast<T>((first + done) / inner % shape[axis]));
    done += run;
  }
}

}  // namespace

template <class T>
Interpreter<T>::Interpreter(const Program& program, const Shape& shape, const Buffers& buffers)
    : program_(program),
      shape_(shape),
      span_(std::min(kSpan, elements(shape))),
      storage_((program.registers() - program.first_load()) * span_),
      registers_(program.registers()) {
  for (const Access& access : program.loads) loads_.emplace_back(access, shape, buffers);
  for (Register value = program.first_load(); value < program.registers(); ++value) registers_[value] = storage(value);
  Register next = program.first_scalar();
  for (const int scalar : program.scalars)
    std::fill_n(storage(next++), span_, static_cast<T>(buffers.memory.scalars[scalar]));
  for (const double constant : program.constants) std::fill_n(storage(next++), span_, static_cast<T>(constant));
}

template <class T>
void Interpreter<T>::run(int64_t first, int64_t count) {
  Register next = program_.first_load();
  for (const Accessor& load : loads_) load.load(first, count, storage(next++));
  for (const int axis : program_.indices) fill_index(shape_, axis, first, count, storage(next++));
  next = program_.first_instruction();
  for (const Instruction& instruction : program_.code) execute(instruction, registers_.data(), count, storage(next++));
}

template class Interpreter<float>;
template class Interpreter<double>;

}  // namespace spotweld::cpu
