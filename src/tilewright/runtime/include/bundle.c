// Calls an entry point with many tensors. apache-tvm-ffi would allocate an owning handle for each one.

#include <stdint.h>

#include "entry.h"

typedef struct tw_object tw_object;
extern tw_object PyLong_Type, PyFloat_Type;
extern tw_object *PyObject_Type(tw_object *);
extern void Py_DecRef(tw_object *);
extern tw_object *PyTuple_GetItem(tw_object *, intptr_t);
extern long long PyLong_AsLongLong(tw_object *);
extern double PyFloat_AsDouble(tw_object *);
extern void *PyErr_Occurred(void);

// DLPack's table of C functions, as far as the one that describes a tensor without owning it.
typedef struct {
  uint32_t major, minor;
  void *previous, *allocate, *export_owned, *import_owned;
  int (*describe)(tw_object *, tw_tensor *);
} tw_exchange;

// Runs with the GIL, and leaves any exception set. `args` has room for a tensor for each, after them all.
void tw_bundle(tw_object *tuple, int count, const tw_exchange *exchange, tw_any *args) {
  tw_tensor *tensors = (tw_tensor *)(args + count);
  for (int i = 0; i < count; i++) {
    tw_object *item = PyTuple_GetItem(tuple, i);
    tw_object *type = PyObject_Type(item);
    Py_DecRef(type);
    if (type == &PyLong_Type) {
      args[i] = (tw_any){.type = TW_INT, .integer = PyLong_AsLongLong(item)};
      if (PyErr_Occurred()) return;
    } else if (type == &PyFloat_Type) {
      args[i] = (tw_any){.type = TW_FLOAT, .real = PyFloat_AsDouble(item)};
    } else {
      if (exchange->describe(item, &tensors[i])) return;
      args[i] = (tw_any){.type = TW_TENSOR_POINTER, .pointer = (char *)&tensors[i]};
    }
  }
}

// Takes an entry point, the bundle, its length, and one tensor, for which the caller has set the stream.
int tw_call_bundle(void *self, const tw_any *args, int32_t count, tw_any *result) {
  typedef int tw_function(void *, const tw_any *, int32_t, tw_any *);
  tw_function *const *call = (tw_function **)(args[0].pointer + TW_OBJECT_HEADER_BYTES);
  return (*call)(args[0].pointer, (const tw_any *)args[1].integer, args[2].integer, result);
}
