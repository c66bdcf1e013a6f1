// Converts the simulator's arguments and results between Python objects and C++ structs.
#include "python/simulator.h"

#include <algorithm>
#include <bit>
#include <unordered_map>

#include "core/error.h"
#include "sim/architectures.h"
#include "sim/findings.h"
#include "sim/simulate.h"

namespace ridgeline::python {
namespace {

using sim::Work;

template <class Type>
struct Field {
  const char* name;
  Type Work::* member;
};

constexpr Field<int64_t> kSizes[] = {{"value_bytes", &Work::value_bytes},
                                     {"batch", &Work::batch},
                                     {"rows", &Work::rows},
                                     {"columns", &Work::columns},
                                     {"depth", &Work::k},
                                     {"heads", &Work::heads},
                                     {"kv_heads", &Work::kv_heads},
                                     {"height", &Work::height},
                                     {"width", &Work::width},
                                     {"out_height", &Work::out_height},
                                     {"out_width", &Work::out_width},
                                     {"filter_size_d", &Work::filter_size_d},
                                     {"filter_size_h", &Work::filter_size_h},
                                     {"filter_size_w", &Work::filter_size_w},
                                     {"stride", &Work::stride},
                                     {"groups", &Work::groups},
                                     {"moved_bytes", &Work::moved_bytes}};
constexpr Field<bool> kFlags[] = {{"causal", &Work::causal},
                                  {"cross", &Work::cross},
                                  {"flash2", &Work::flash2},
                                  {"tf32", &Work::tf32},
                                  {"misaligned", &Work::misaligned},
                                  {"masked", &Work::masked},
                                  {"planes", &Work::planes},
                                  {"float16", &Work::float16},
                                  {"odd", &Work::odd},
                                  {"older_kernel", &Work::older_kernel}};

double number_of(PyObject* object) {
  const double value = PyFloat_AsDouble(object);
  if (value == -1 && PyErr_Occurred() != nullptr) throw PythonError();
  return value;
}

template <class Enumeration, size_t kCount>
Enumeration named(const std::array<std::string_view, kCount>& names, PyObject* name) {
  if (name == nullptr) return {};
  const auto* found = std::ranges::find(names, text_of(name));
  if (found == names.end()) fail(Failure::kInvalidValue, "the simulator knows no '", text_of(name), "'");
  return static_cast<Enumeration>(found - names.begin());
}

template <class Enumeration, size_t kCount>
Object name_in(const std::array<std::string_view, kCount>& names, Enumeration value) {
  return make_string(names[static_cast<size_t>(value)]);
}

template <class Read>
auto vector_of(PyObject* tuple, Read&& read) {
  const Py_ssize_t size = PyTuple_Size(tuple);
  if (size < 0) throw PythonError();
  std::vector<decltype(read(tuple))> values;
  values.reserve(size);
  for (Py_ssize_t i = 0; i < size; ++i) values.push_back(read(item(tuple, i)));
  return values;
}

template <class Numbers>
Numbers numbers_of(PyObject* tuple) {
  std::array<double, sizeof(Numbers) / sizeof(double)> numbers{};
  for (size_t i = 0; i < numbers.size(); ++i) numbers[i] = number_of(item(tuple, i));
  return std::bit_cast<Numbers>(numbers);
}

Work read_work(PyObject* fields) {
  const auto field = [&](const char* name) { return PyDict_GetItemString(fields, name); };
  Work work{named<sim::Kind>(sim::kKindNames, field("kind")),
            named<sim::Role>(sim::kRoleNames, field("role")),
            named<sim::Access>(sim::kAccessNames, field("access")),
            named<sim::Variant>(sim::kVariantNames, field("variant"))};
  for (const auto& [name, member] : kSizes) {
    if (PyObject* size = field(name)) work.*member = integer_of(size);
  }
  for (const auto& [name, member] : kFlags) work.*member = field(name) == Py_True;
  return work;
}

// A long trace repeats the same few dicts, so each is read only once.
std::vector<Work> read_works(PyObject* tuple) {
  std::unordered_map<PyObject*, Work> known;
  return vector_of(tuple, [&](PyObject* fields) {
    const auto found = known.find(fields);
    return found != known.end() ? found->second : known[fields] = read_work(fields);
  });
}

Object make_work(const Work& work) {
  Object fields = own(PyDict_New());
  const auto set = [&](const char* name, const Object& value) {
    if (PyDict_SetItemString(fields.get(), name, value.get()) != 0) throw PythonError();
  };
  set("kind", name_in(sim::kKindNames, work.kind));
  set("role", name_in(sim::kRoleNames, work.role));
  set("access", name_in(sim::kAccessNames, work.access));
  set("variant", name_in(sim::kVariantNames, work.variant));
  for (const auto& [name, member] : kSizes) set(name, own(PyLong_FromLongLong(work.*member)));
  for (const auto& [name, member] : kFlags) set(name, share(work.*member ? Py_True : Py_False));
  return fields;
}

sim::Profile read_profile(PyObject* fields) {
  const auto number = [&](const char* name) {
    return number_of(own(PyMapping_GetItemString(fields, name)).get());
  };
  return {number("processors"),
          number("cache_bytes"),
          number("launch_us"),
          1e-6 * number("bytes_per_second"),
          1e-6 * number("flops_per_second"),
          1e-6 * number("fp8_flops_per_second"),
          1e-6 * number("fp32_flops_per_second")};
}

// (begin, end, launch's begin, launch's end, requested, stream, operation, purpose)
sim::Activity read_activity(PyObject* fields) {
  const auto times = numbers_of<std::array<double, 5>>(fields);
  return {{times[0], times[1]},
          {times[2], times[3]},
          times[4],
          integer_of(item(fields, 5)),
          integer_of(item(fields, 6)),
          named<sim::Purpose>(sim::kPurposeNames, item(fields, 7))};
}

}  // namespace

Object build_architecture(PyObject* const* slots) {
  const std::string_view name = text_of(slots[0]);
  const int64_t batch = integer_of(slots[1]);
  const int64_t tokens = integer_of(slots[3]);
  if (name == "llama") return tuple_of(sim::llama(batch, tokens), make_work);
  if (name == "llama-decode") return tuple_of(sim::llama_decode(batch, tokens), make_work);
  if (name == "wan") return tuple_of(sim::wan(batch, tokens), make_work);
  const auto unet = name == "sdxl" ? sim::stable_diffusion_xl : sim::stable_diffusion_15;
  const auto build = name == "flux" ? sim::flux : unet;
  return tuple_of(build(batch, integer_of(slots[2]), tokens), make_work);
}

Object simulate_works(PyObject* const* slots) {
  const std::vector<Work> works = read_works(slots[0]);
  const sim::Kernels kernels{named<sim::Model>(sim::kModelNames, slots[2]),
                             numbers_of<sim::VendorConstants>(slots[3]),
                             numbers_of<decltype(sim::Kernels::efficiencies)>(slots[4])};
  auto work = works.begin();
  return tuple_of(sim::simulate(works, read_profile(slots[1]), kernels), [&](const sim::Estimate& estimate) {
    const Work& own_work = *work++;
    return own(Py_BuildValue("(idddd)", static_cast<int>(estimate.work_class), estimate.microseconds,
                             estimate.softmax_microseconds, own_work.flops(), own_work.bytes()));
  });
}

Object explain_timeline(PyObject* const* slots) {
  const sim::Timeline timeline{read_works(slots[0]), vector_of(slots[1], read_activity),
                               vector_of(slots[2], numbers_of<sim::Interval>),
                               vector_of(slots[3], numbers_of<sim::Interval>)};
  const auto device = slots[4] == Py_None ? std::nullopt : std::optional(read_profile(slots[4]));
  std::vector<sim::Loss> losses =
      sim::busy_losses(timeline, device, numbers_of<sim::VendorConstants>(slots[5]));
  std::ranges::copy(sim::idle_losses(timeline), std::back_inserter(losses));
  return tuple_of(losses, [](const sim::Loss& loss) {
    return own(Py_BuildValue("(NLd)", name_in(sim::kCauseNames, loss.cause).release(),
                             static_cast<long long>(loss.operation), loss.microseconds));
  });
}

Object class_names() { return tuple_of(sim::kClassNames, make_string); }

}  // namespace ridgeline::python
