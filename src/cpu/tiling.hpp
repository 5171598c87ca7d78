// Cuts a kernel into tasks. The cuts depend on shapes alone, so results do not depend on the number of threads.
#pragma once

#include <algorithm>

#include "base/math.hpp"

namespace spotweld::cpu {

struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  [[nodiscard]] int64_t size() const { return end - begin; }
  /// Counted from `origin`.
  [[nodiscard]] Range from(int64_t origin) const { return {begin - origin, end - origin}; }
};

/// A range in equal parts, but for a shorter last one.
class Parts {
 public:
  Parts(Range whole, int64_t limit) : whole_(whole), step_(limit) {
    // Even the parts out, in whole vectors.
    if (count() > 1) step_ = std::min(limit, round_up(ceil_div(whole.size(), count()), 16));
  }
  Parts(int64_t size, int64_t limit) : Parts(Range{0, size}, limit) {}

  [[nodiscard]] int64_t size() const { return whole_.size(); }
  [[nodiscard]] int64_t count() const { return ceil_div(size(), step_); }
  Range operator[](int64_t i) const {
    return {whole_.begin + i * step_, std::min(whole_.begin + (i + 1) * step_, whole_.end)};
  }

  template <class F>
  void each(F&& f) const {
    for (int64_t i = 0; i < count(); ++i) f((*this)[i]);
  }

 private:
  Range whole_;
  int64_t step_;
};

struct Tile {
  Range rows;
  Range columns;

  [[nodiscard]] int64_t size() const { return rows.size() * columns.size(); }
};

/// A stack of matrices in tiles. A *band* is a row of tiles; a tile's rows count through the whole stack.
struct Tiling {
  int64_t matrices = 1;
  Parts rows;
  Parts columns;

  [[nodiscard]] int64_t bands() const { return matrices * rows.count(); }
  [[nodiscard]] int64_t count() const { return bands() * columns.count(); }
  [[nodiscard]] int64_t band(int64_t tile) const { return tile / columns.count(); }
  Tile operator[](int64_t tile) const {
    const int64_t above = band(tile) / rows.count() * rows.size();
    const Range within = rows[band(tile) % rows.count()];
    return {{above + within.begin, above + within.end}, columns[tile % columns.count()]};
  }
};

}  // namespace spotweld::cpu
