// A second PyTorch device, "card", for machines without a GPU.
//
// Its ops are the CPU's, but its tensors are as foreign as a GPU's: they do not mix with the
// host's, NumPy cannot see them, their memory can run out, and a backward pass runs on a thread of
// its own. It counts the bytes that it holds, and those that cross to or from the host.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <atomic>
#include <set>

// plugin.py has the same fields.
struct Counters {
  std::atomic<int64_t> bytes_crossed, bytes_held, peak_bytes, capacity = INT64_MAX;
} counters;

namespace {

const c10::Device card(c10::kPrivateUse1, 0);
const c10::DispatchKeySet host_keys(c10::DispatchKey::CPU), card_keys(c10::DispatchKey::PrivateUse1);

// They change what a tensor is laid over, which the CPU's code does for any device.
const std::set<std::string> relaying = {"aten::set_", "aten::resize_", "aten::is_set_to"};

struct Allocator : c10::Allocator {
  struct Block {
    void* data;
    int64_t size;
  };

  c10::DataPtr allocate(size_t bytes) override {
    int64_t size = bytes;
    TORCH_CHECK_WITH(OutOfMemoryError, size <= counters.capacity - counters.bytes_held,
                     "card out of memory. Tried to allocate ", size, " bytes.");
    counters.peak_bytes = std::max<int64_t>(counters.peak_bytes, counters.bytes_held += size);
    auto* block = new Block{c10::alloc_cpu(size), size};
    return {block->data, block, release, card};
  }

  static void release(void* context) {
    std::unique_ptr<Block> block(static_cast<Block*>(context));
    counters.bytes_held -= block->size;
    c10::free_cpu(block->data);
  }

  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
} allocator;

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  at::Generator getNewGenerator(c10::DeviceIndex) const override {
    return at::detail::createCPUGenerator();
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    auto data = allocator.allocate(size);
    allocator.copy_data(data.get(), storage.data(), std::min(size, storage.nbytes()));
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(size);
  }
};

struct Guard : c10::impl::NoOpDeviceGuardImpl<c10::kPrivateUse1> {
  c10::Device getDevice() const override { return card; }
  c10::Device exchangeDevice(c10::Device) const override { return card; }
  c10::Stream getStream(c10::Device) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, card);
  }
  c10::Stream getDefaultStream(c10::Device on) const override { return getStream(on); }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return getStream(card); }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  void synchronizeDevice(c10::DeviceIndex) const override {}
};

at::Tensor empty(c10::IntArrayRef shape, std::optional<c10::ScalarType> dtype,
                 std::optional<c10::Layout>, std::optional<c10::Device>, std::optional<bool>,
                 std::optional<c10::MemoryFormat> format) {
  return at::detail::empty_generic(shape, &allocator, card_keys, c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(c10::IntArrayRef shape, c10::IntArrayRef strides,
                         std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
                         std::optional<c10::Device>, std::optional<bool>) {
  return at::detail::empty_strided_generic(shape, strides, &allocator, card_keys,
                                           c10::dtype_or_default(dtype));
}

// The same memory as a tensor of the host's. An op that enlarges it moves it elsewhere.
at::Tensor seen_from_host(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  c10::Storage storage({}, tensor.storage().nbytes(), {tensor.storage().mutable_data(), c10::kCPU},
                       c10::GetCPUAllocator(), true);
  auto alias = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), host_keys, tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                     tensor.storage_offset());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

// Neither autograd nor a dispatch mode sees how a GPU computes an op.
struct Unobserved {
  c10::impl::ExcludeDispatchKeyGuard guard{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                           c10::python_ks | c10::autocast_dispatch_keyset};
};

at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool) {
  Unobserved unobserved;
  if (from.device() != to.device()) counters.bytes_crossed += from.nbytes();
  seen_from_host(to).copy_(seen_from_host(from));
  return to;
}

// Gives the value with each of its tensors changed.
template <typename Change>
c10::IValue with_tensors(const c10::IValue& value, Change change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isList()) return value;
  auto items = value.toList().copy();
  for (size_t at = 0; at < items.size(); ++at) items.set(at, with_tensors(items.get(at), change));
  return items;
}

void compute(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const auto &arguments = schema.arguments(), &returns = schema.returns();
  auto is_written = [](const c10::Argument& x) { return x.alias_info() && x.alias_info()->isWrite(); };
  bool is_view = !returns.empty() && returns[0].alias_info() && !is_written(returns[0]);
  if (is_view || relaying.count(schema.name())) return op.redispatchBoxed(host_keys, stack);

  Unobserved unobserved;
  auto given = torch::jit::pop(*stack, arguments.size());
  std::vector<std::pair<at::Tensor, at::Tensor>> written;
  for (size_t at = 0; at < given.size(); ++at) {
    bool is_index = arguments[at].name() == "indices" && given[at].isList();
    stack->push_back(given[at].isDevice() ? c10::Device(c10::kCPU) : with_tensors(given[at], [&](auto x) {
      bool is_number = !x.dim() && !is_written(arguments[at]);
      TORCH_CHECK(!x.is_cpu() || is_number || is_index,
                  "Expected all tensors to be on the same device, but found card:0 and cpu, in ",
                  schema.name());
      counters.bytes_crossed += is_index && x.is_cpu() ? x.nbytes() : 0;
      auto alias = seen_from_host(x);
      if (is_written(arguments[at])) written.emplace_back(x, alias);
      return alias;
    }));
  }
  op.callBoxed(stack);

  for (auto& [tensor, alias] : written) {
    if (tensor.sizes() == alias.sizes() && tensor.data_ptr() == alias.data_ptr()) continue;
    auto values = alias.clone();
    seen_from_host(tensor.resize_(alias.sizes())).copy_(values);
  }
  for (auto result = stack->end() - returns.size(); result != stack->end(); ++result) {
    *result = with_tensors(*result, [&](const at::Tensor& x) {
      for (auto& [tensor, alias] : written) {
        if (alias.is_same(x)) return tensor;
      }
      auto layout = x.is_non_overlapping_and_dense() ? x : x.contiguous();
      auto placed = empty_strided(x.sizes(), layout.strides(), x.scalar_type(), {}, {}, {});
      seen_from_host(placed).copy_(x);
      return placed;
    });
  }
}

}  // namespace

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<compute>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  c10::SetAllocator(c10::kPrivateUse1, &allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_copy_from", copy_from);
  // PyTorch's own forms of these for an unknown device raise, or round their steps.
  for (auto name : {"convolution", "convolution_backward", "native_layer_norm", "native_group_norm"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<compute>());
  }
}
