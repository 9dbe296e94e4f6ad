// Releasing the interpreter's lock, in a way that lets Python exit meanwhile.
#pragma once

#include <pybind11/pybind11.h>
#include <unistd.h>

namespace drrsim {

// A Python that is exiting ends a daemon thread by unwinding it, which aborts the process at the first C++
// destructor. A thread that is unwound out of `call` sleeps until the process ends instead, as in
// Python 3.14.
template <class Call>
__attribute__((noinline)) void call_python(Call call) {
  struct Guard {
    bool has_returned = false;
    ~Guard() {
      while (!has_returned) pause();
    }
  } guard;
  call();
  guard.has_returned = true;
}

class ReleasedGil {
 public:
  ReleasedGil() = default;
  ReleasedGil(const ReleasedGil&) = delete;
  ~ReleasedGil() { acquire(); }

  // Takes the lock back for one call. If that fails, it leaves Python's error set and returns false.
  bool call(const pybind11::handle& function) {
    acquire();
    bool has_succeeded = false;
    call_python([&] {
      PyObject* result = PyObject_CallNoArgs(function.ptr());
      has_succeeded = result != nullptr;
      Py_XDECREF(result);
    });
    state_ = PyEval_SaveThread();
    return has_succeeded;
  }

 private:
  void acquire() {
    call_python([this] { PyEval_RestoreThread(state_); });
  }

  PyThreadState* state_ = PyEval_SaveThread();
};

}  // namespace drrsim
