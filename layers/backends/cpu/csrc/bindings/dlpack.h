// Looks into a tensor through DLPack's C exchange API, a stable ABI that needs no torch header.
#pragma once

#include <Python.h>

#include <cstdint>

namespace dlpack {

constexpr int32_t CPU = 1;
enum TypeCode : uint8_t { INT = 0, UINT = 1, FLOAT = 2, BFLOAT = 4, BOOL = 6 };

// This has the layout of `DLTensor`. The shape and the strides, in elements, are the tensor's own arrays.
struct Tensor {
  char* data;
  int32_t device_type, device_id, axes;
  uint8_t type_code, bits;
  uint16_t lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
};

// This has the layout of `DLPackExchangeAPI` in major version 1, as far as it is used.
struct Exchange {
  uint32_t major, minor;
  const Exchange* older;
  void (*unused[3])();
  int (*describe)(void* object, Tensor* result);
};

inline PyTypeObject* tensor_type;
inline const Exchange* exchange;

// Finds the API on `torch.Tensor`, or sets an ImportError.
inline bool connect() {
  PyObject* torch = PyImport_ImportModule("torch");
  PyObject* type = torch ? PyObject_GetAttrString(torch, "Tensor") : nullptr;
  PyObject* capsule = type ? PyObject_GetAttrString(type, "__dlpack_c_exchange_api__") : nullptr;
  exchange = static_cast<Exchange*>(capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : nullptr);
  tensor_type = reinterpret_cast<PyTypeObject*>(type);
  Py_XDECREF(capsule);
  Py_XDECREF(torch);
  while (exchange && exchange->major != 1) exchange = exchange->older;
  if (exchange && exchange->describe) return true;
  PyErr_SetString(PyExc_ImportError, "this torch lacks version 1 of DLPack's C exchange API");
  return false;
}

// Returns false for anything but a dense tensor with memory.
inline bool describe(PyObject* object, Tensor& result) {
  if (!PyObject_TypeCheck(object, tensor_type)) return false;
  if (exchange->describe(object, &result) == 0) return true;
  PyErr_Clear();
  return false;
}

inline bool has_adjacent_channels(const Tensor& tensor) {
  const int last = tensor.axes - 1;
  return last < 0 || tensor.shape[last] == 1 || tensor.strides[last] == 1;
}

}  // namespace dlpack
