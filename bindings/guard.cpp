// The loop of tracing/guard.py, which runs before every call of a fused model and reads some 20 values for each layer.
#include <vector>

#include "bindings.hpp"

namespace nb = nanobind;

namespace spotweld {
namespace {

enum class Read { kEntry, kItem, kItemClass, kIsSet, kAttribute, kClass, kLength };  // As `Read` in guard.py.

// It owns no object, so the garbage collector need not see it. The guard keeps them all alive.
class Reads {
 public:
  explicit Reads(nb::handle absent) : absent_(absent.ptr()) {}

  void add(int read, nb::handle owner, nb::handle name, nb::handle value) {
    entries_.push_back({static_cast<Read>(read), owner.ptr(), name.ptr(), value.ptr()});
  }

  // Returns -1 if each from `start` on would give the same object again.
  int first_change(int start) const {
    for (int i = start; i < static_cast<int>(entries_.size()); ++i) {
      if (holds(entries_[i])) continue;
      PyErr_Clear();
      return i;
    }
    return -1;
  }

 private:
  struct Entry {
    Read read;
    PyObject *owner, *name, *value;
  };

  bool holds(const Entry& e) const {
    switch (e.read) {
      case Read::kEntry: {
        const PyObject* found = PyDict_GetItemWithError(e.owner, e.name);
        return (found ? found : absent_) == e.value;
      }
      case Read::kItem:
        return nb::steal(PyObject_GetItem(e.owner, e.name)).is(e.value);
      case Read::kItemClass: {
        const nb::object found = nb::steal(PyObject_GetItem(e.owner, e.name));
        return found && found.type().is(e.value);
      }
      case Read::kIsSet: {
        PyObject* found = PyDict_GetItemWithError(e.owner, e.name);
        return (found ? PyObject_IsTrue(found) : 0) == (e.value == Py_True);
      }
      case Read::kAttribute:
        return nb::getattr(e.owner, e.name, absent_).is(e.value);
      case Read::kClass:
        return nb::handle(e.owner).type().is(e.value);
      case Read::kLength:
        return PyObject_Length(e.owner) == PyLong_AsSsize_t(e.value);
    }
    return false;
  }

  PyObject* absent_;
  std::vector<Entry> entries_;
};

}  // namespace

void bind_guard(nb::module_& m) {
  nb::class_<Reads>(m, "Reads")
      .def(nb::init<nb::handle>())
      .def("add", &Reads::add, nb::arg("read"), nb::arg("owner").none(), nb::arg("name").none(),
           nb::arg("value").none())
      .def("first_change", &Reads::first_change);
}

}  // namespace spotweld
