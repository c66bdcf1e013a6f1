// What the extension needs from a library of arrays, in order to run a call on them directly.
#pragma once

#include "dispatch/dlpack.h"
#include "python/call.h"

namespace ridgeline::python {

// The array cannot be read in place, so the call goes back to Python. In PyTorch it is meta, sparse, a lazy
// zero, or wrapped by one of torch.func's transforms. In NumPy it has a dtype or strides that DLPack lacks.
struct NotDirect : std::exception {};

struct ArrayView {
  static constexpr int kMostAxes = 64;  // As in NumPy.

  DLTensor tensor;
  bool read_only = false;
  // For a library whose arrays do not keep these as DLPack does.
  std::array<int64_t, kMostAxes> shape;
  std::array<int64_t, kMostAxes> strides;
};

class Framework {
 public:
  // May throw NotDirect.
  virtual void view(PyObject* array, ArrayView& view) const = 0;

  // What `allocate` needs to make a plain array of this type. Repeated calls use it again.
  virtual Object allocation(const ResultType& type, Device device) const = 0;
  // `neighbour` is one of the call's arrays. Returns the array and its address.
  virtual Object allocate(PyObject* allocation, PyObject* neighbour, Device device,
                          std::byte*& address) const = 0;

  virtual void* current_stream(Device device) const = 0;

  // `arrays` is a tuple of the caller's arrays that the call is about to write.
  virtual void mark_written(PyObject* /*arrays*/) const {}

 protected:
  ~Framework() = default;
};

// The first array of a call, which decides its framework. Null if it has none.
PyObject* first_array(PyObject* const* slots);

class Signature;

// Checks, plans and launches a call, or launches the cached program of an earlier one like it.
Object run(const Framework& framework, PyObject* const* slots, const Signature& signature);

}  // namespace ridgeline::python
