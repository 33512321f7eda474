// The Python entry points. They take addresses and sizes as plain numbers, so no torch header is needed.
//
// Each kernel's entry point only reads its arguments into a launch, and `run` runs launches.
#include <Python.h>

#include <stdexcept>
#include <string>

#include "bindings/launch.h"

float* scratch(Index floats) {
  struct alignas(64) Line {
    float values[16];
  };
  thread_local std::vector<Line> lines;
  const size_t needed = floats / 16 + 1;
  if (lines.size() < needed) lines = std::vector<Line>(needed);
  return reinterpret_cast<float*>(lines.data());
}

namespace {

std::vector<const InstructionSet*> supported_sets() {
  std::vector<const InstructionSet*> found;
#ifdef __x86_64__
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    found.push_back(&avx512_set);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back(&avx2_set);
#endif
  found.push_back(&portable_set);
  return found;
}

const InstructionSet* current_set = supported_sets().front();

class Keywords final : public Arguments {
 public:
  Keywords(PyObject* const* values, PyObject* names)
      : values_(values), names_(names), count_(names ? PyTuple_Size(names) : 0) {}

  bool all_read() const { return next_ == count_; }
  Index integer(const char* name) override { return PyLong_AsLongLong(take(name)); }
  float real(const char* name) override { return static_cast<float>(PyFloat_AsDouble(take(name))); }
  char* address(const char* name) override { return as_address(take(name)); }
  std::vector<char*> addresses(const char* name) override { return each<char*>(take(name), as_address); }
  std::vector<Index> integers(const char* name) override {
    return each<Index>(take(name), PyLong_AsLongLong);
  }
  std::vector<Weight> weights(const char* name) override { return each<Weight>(take(name), as_weight); }

  Heads heads(const char* name, Dtype dtype) override {
    PyObject* pair = take(name);
    if (pair == Py_None) return {};
    const auto stride = [&](int axis) -> Index {
      return PyLong_AsLongLong(item(item(pair, 1), axis)) * size_of(dtype);
    };
    return {as_address(item(pair, 0)), stride(0), stride(1), stride(2)};
  }

 private:
  PyObject* take(const char* name) {
    if (all_read() || PyUnicode_CompareWithASCIIString(item(names_, next_), name) != 0) {
      throw std::invalid_argument(std::string("the next argument must be ") + name);
    }
    return values_[next_++];
  }

  static PyObject* item(PyObject* tuple, Py_ssize_t i) {
    if (PyObject* found = PyTuple_GetItem(tuple, i)) return found;
    throw std::invalid_argument("expected a longer tuple");
  }

  static char* as_address(PyObject* number) {
    if (number == Py_None) return nullptr;
    if (void* address = PyLong_AsVoidPtr(number)) return static_cast<char*>(address);
    throw std::invalid_argument("a tensor has no memory; its storage was freed");
  }

  static Weight as_weight(PyObject* fields) {
    if (fields == Py_None) return {};
    const auto address = [&](int i) { return as_address(item(fields, i)); };
    const auto number = [&](int i) -> Index { return PyLong_AsLongLong(item(fields, i)); };
    const auto dtype = static_cast<Dtype>(number(1));
    if (PyTuple_Size(fields) == 2) return {address(0), dtype};
    return {address(0), dtype, static_cast<Code>(number(2)), address(3), address(4), number(5), number(6)};
  }

  template <class T, class Convert>
  static std::vector<T> each(PyObject* list, Convert convert) {
    if (!PyList_Check(list)) throw std::invalid_argument("expected a list");
    std::vector<T> values(PyList_Size(list));
    for (size_t i = 0; i < values.size(); i++) values[i] = convert(PyList_GetItem(list, i));
    return values;
  }

  PyObject *const *values_, *names_;
  Py_ssize_t count_, next_ = 0;
};

template <class Body>
PyObject* raising_in_python(Body body) {
  try {
    return body();
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
    return nullptr;
  }
}

constexpr const char* LAUNCH = "ropewalk.launch";

Launch* launch_in(PyObject* capsule) { return static_cast<Launch*>(PyCapsule_GetPointer(capsule, LAUNCH)); }

// `number` is the kernel's place in the table of every instruction set.
PyObject* prepare(PyObject* number, PyObject* const* values, Py_ssize_t positional, PyObject* names) {
  return raising_in_python([&]() -> PyObject* {
    Keywords in(values + positional, names);
    std::unique_ptr<Launch> launch(current_set->begin[PyLong_AsLong(number)].prepare(in));
    if (PyErr_Occurred()) return nullptr;
    if (positional || !in.all_read()) throw std::invalid_argument("too many arguments");
    return PyCapsule_New(launch.release(), LAUNCH, [](PyObject* capsule) { delete launch_in(capsule); });
  });
}

struct ReleasedInterpreter {
  PyThreadState* state = PyEval_SaveThread();
  ~ReleasedInterpreter() { PyEval_RestoreThread(state); }
};

PyObject* run(PyObject*, PyObject* const* capsules, Py_ssize_t count) {
  return raising_in_python([&]() -> PyObject* {
    std::vector<const Launch*> launches(count);
    std::transform(capsules, capsules + count, launches.begin(), launch_in);
    if (PyErr_Occurred()) return nullptr;
    {
      ReleasedInterpreter released;
      for (const Launch* launch : launches) launch->run();
    }
    Py_RETURN_NONE;
  });
}

// Python could not list these without touching every value, which takes longer than a small layer does.
PyObject* member_ids(PyObject*, PyObject* dictionaries) {
  return raising_in_python([&]() -> PyObject* {
    std::vector<PyObject*> ids;
    for (Py_ssize_t i = 0, count = PyList_Size(dictionaries); i < count; i++) {
      PyObject *dictionary = PyList_GetItem(dictionaries, i), *key, *value;
      for (Py_ssize_t place = 0; PyDict_Next(dictionary, &place, &key, &value);) {
        ids.push_back(key);
        ids.push_back(value);
      }
      ids.push_back(nullptr);
    }
    if (PyErr_Occurred()) return nullptr;
    return PyBytes_FromStringAndSize(reinterpret_cast<char*>(ids.data()), ids.size() * sizeof ids[0]);
  });
}

PyObject* instruction_set(PyObject*, PyObject*) { return PyUnicode_FromString(current_set->name); }

PyObject* use_instruction_set(PyObject*, PyObject* name) {
  for (const InstructionSet* candidate : supported_sets()) {
    if (PyUnicode_Check(name) && PyUnicode_CompareWithASCIIString(name, candidate->name) == 0) {
      current_set = candidate;
      Py_RETURN_TRUE;
    }
  }
  Py_RETURN_FALSE;
}

// Every processor with AMX has AVX-512 BF16 too.
PyObject* has_bfloat16_units(PyObject*, PyObject*) {
#if defined(__x86_64__)
  return PyBool_FromLong(__builtin_cpu_supports("avx512bf16"));
#else
  Py_RETURN_FALSE;
#endif
}

template <class Function>
PyCFunction as_method(Function function) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
}

PyMethodDef methods[] = {
    {"run", as_method(run), METH_FASTCALL, "Runs the given launches in order."},
    {"member_ids", member_ids, METH_O, "The addresses of all keys and values in a list of dicts, as bytes."},
    {"instruction_set", instruction_set, METH_NOARGS, "The name of the instruction set in use."},
    {"has_bfloat16_units", has_bfloat16_units, METH_NOARGS, "Whether the CPU multiplies bfloat16 natively."},
    {"use_instruction_set", use_instruction_set, METH_O,
     "Switches to a set, for tests; False if the CPU lacks it."},
    {},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernels", "Inner loops of the CPU backend.", 0, methods};

bool add_kernel(PyObject* module, long place) {
  const char* name = portable_set.begin[place].name;
  auto* method = new PyMethodDef{name, as_method(prepare), METH_FASTCALL | METH_KEYWORDS, nullptr};
  PyObject* number = PyLong_FromLong(place);
  PyObject* function = number ? PyCFunction_NewEx(method, number, nullptr) : nullptr;
  const bool added = PyModule_AddObjectRef(module, name, function) == 0;
  Py_XDECREF(number);
  Py_XDECREF(function);
  return added;
}

}  // namespace

PyMODINIT_FUNC PyInit__kernels() {
  PyObject* module = PyModule_Create(&definition);
  for (long place = 0; module && place < portable_set.end - portable_set.begin; place++) {
    if (!add_kernel(module, place)) Py_CLEAR(module);
  }
  return module;
}
