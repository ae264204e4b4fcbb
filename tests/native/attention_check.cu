// Runs every attention kernel on allocations of exactly the right size, for compute-sanitizer:
// XLA's pooled memory would hide an overrun. Each result must be written in full, and the two kinds
// of product must agree. tests/attention compares the values with float64.
//
// `attention_check SHARE SHARES` runs one share of the cases.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdio>
#include <map>
#include <memory>
#include <random>

#include "cuda/attention/launch.h"
#include "ffi/attention_call.h"

namespace {

using namespace jax_softmax;
using ffi::ElementType;
using ffi::Shape;
namespace attn = cuda::attention;

void must(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

// Arrays on the GPU, by the names that the custom calls give them.
class Arrays {
 public:
  // Left unwritten, so that initcheck sees a read of it.
  void allocate(const std::string& name, ElementType type, const Shape& shape) {
    void* data;
    must(cudaMalloc(&data, count_of(shape) * size_of(type)));
    owners_.emplace_back(data, cudaFree);
    buffers_[name] = {"", data, type, shape};
  }

  template <class Draw>
  void fill(const std::string& name, ElementType type, const Shape& shape, Draw draw) {
    allocate(name, type, shape);
    visit(type, [&](auto entry) {
      std::vector<decltype(entry)> entries(count_of(shape));
      for (size_t i = 0; i < entries.size(); ++i) entries[i] = static_cast<float>(draw(i));
      must(cudaMemcpy(buffers_[name].data, entries.data(), entries.size() * sizeof entry,
                      cudaMemcpyDefault));
    });
  }

  std::vector<float> read(const std::string& name) const {
    const ffi::Buffer& buffer = buffers_.at(name);
    std::vector<float> values;
    visit(buffer.type, [&](auto entry) {
      std::vector<decltype(entry)> entries(count_of(buffer.shape));
      must(cudaMemcpy(entries.data(), buffer.data, entries.size() * sizeof entry,
                      cudaMemcpyDefault));
      values.assign(entries.begin(), entries.end());
    });
    return values;
  }

  // Those of `names` that exist. Their names are added to `listed`.
  ffi::Buffers pick(const std::vector<std::string>& names, std::string& listed) const {
    ffi::Buffers picked;
    for (const std::string& name : names) {
      if (!buffers_.count(name)) continue;
      listed += (picked.empty() ? "" : ",") + name;
      picked.push_back(buffers_.at(name));
    }
    return picked;
  }

 private:
  static size_t count_of(const Shape& shape) { return ffi::count_elements(shape, 0, shape.size()); }
  static size_t size_of(ElementType type) {
    return visit(type, [](auto entry) { return sizeof entry; });
  }
  template <class Visit>
  static auto visit(ElementType type, Visit visit) -> decltype(visit(0)) {
    if (type == ElementType::kFloat16) return visit(__half{});
    if (type == ElementType::kBFloat16) return visit(__nv_bfloat16{});
    if (type == ElementType::kBool) return visit(uint8_t{});
    return type == ElementType::kInt32 ? visit(int32_t{}) : visit(float{});
  }

  std::map<std::string, ffi::Buffer> buffers_;
  std::vector<std::shared_ptr<void>> owners_;
};

// The low digits of its number choose the kernels' instances, and the rest of it is drawn.
class Case {
 public:
  static constexpr int kCount = 72;

  Case(int number, bool portable) : random_(number) {
    type_ = number % 2 ? ElementType::kFloat16 : ElementType::kBFloat16;
    const int padded = 64 << number / 2 % 3;
    depth_ = padded - one_of({0, 24});
    value_depth_ = one_of({depth_, 8});
    has_few_queries_ = number / 12 % 3 == 0;
    queries_ = has_few_queries_ ? one_of({1, 5, 40}) : one_of({65, 128, 200});
    keys_ = one_of({3, 136, 331, 520});
    attributes_ = {"",
                   "tiles",
                   portable,
                   0,
                   one_of({-1, -1, 70}),
                   one_of({-1, 0}),
                   one_of({INFINITY, -1e30f}),
                   false};
    attributes_.mask_is_added = attributes_.fill < 0 && one_of({false, true});
    draw_operands(/*has_options=*/number / 6 % 2);
  }

  std::map<std::string, std::vector<float>> run() {
    std::map<std::string, std::vector<float>> found;
    const int pieces = 3;
    arrays_.allocate("output", type_, of_queries(value_depth_));
    arrays_.allocate("lse", kFloat32, rows());
    arrays_.allocate("scratch", kFloat32,
                     {kSequences, kKeyHeads, pieces, queries_ * kMembers * (value_depth_ + 2)});
    forward({"output", "lse", "scratch"});
    found["output in pieces"] = arrays_.read("output");

    arrays_.allocate("output", type_, of_queries(value_depth_));
    arrays_.allocate("remainder", type_, of_queries(value_depth_));
    for (const char* name : {"lse", "max", "log_sum", "d_scale", "delta"})
      arrays_.allocate(name, kFloat32, rows());
    forward({"output", "lse", "max", "log_sum", "remainder"});
    backward();
    for (const char* name : {"output", "d_query", "d_key", "d_value", "d_scale", "delta"})
      found[name] = arrays_.read(name);
    if (!bias_shape_.empty()) found["d_bias"] = arrays_.read("d_bias");
    return found;
  }

 private:
  static constexpr int64_t kSequences = 2, kKeyHeads = 1, kMembers = 2;
  static constexpr ElementType kFloat32 = ElementType::kFloat32, kInt32 = ElementType::kInt32;

  template <class T>
  T one_of(std::initializer_list<T> choices) {
    return choices.begin()[random_() % choices.size()];
  }
  Shape rows() const { return {kSequences, kKeyHeads, queries_, kMembers}; }
  Shape of_queries(int depth) const { return {kSequences, kKeyHeads, queries_, kMembers, depth}; }
  Shape of_keys(int heads, int depth) const { return {kSequences, kKeyHeads, keys_, heads, depth}; }
  Shape like_scores() {
    return {one_of<int64_t>({1, kSequences}), kKeyHeads, one_of<int64_t>({1, kMembers}),
            one_of({1, queries_, queries_}), one_of({1, keys_, keys_, keys_})};
  }

  void fill_normal(const std::string& name, ElementType type, const Shape& shape) {
    std::normal_distribution<float> normal;
    arrays_.fill(name, type, shape, [&](size_t) { return normal(random_); });
  }

  void draw_operands(bool has_options) {
    fill_normal("query", type_, of_queries(depth_));
    fill_normal("key", type_, of_keys(1, depth_));
    fill_normal("value", type_, of_keys(1, value_depth_));
    fill_normal("d_output", type_, of_queries(value_depth_));
    fill_normal("d_lse", kFloat32, rows());
    if (one_of({false, true})) fill_normal("sink", kFloat32, {1, kKeyHeads, kMembers});
    arrays_.fill("scale", kFloat32, {1, 1}, [](size_t) { return 0.1f; });
    arrays_.fill("query_offset", kInt32, {1, 1}, [&](size_t) { return keys_ - queries_; });
    arrays_.fill("lengths", kInt32, {kSequences, 1},
                 [&](size_t i) { return i ? keys_ + 9 : random_() % keys_; });
    if (one_of({false, true})) draw_mask("where");
    if (!has_options) return;
    attributes_.softcap = one_of({0.0f, 5.0f});
    if (one_of({false, true})) draw_mask("dropout_mask");
    fill_normal("bias", one_of({kFloat32, type_}), bias_shape_ = like_scores());
  }

  void draw_mask(const std::string& name) {
    const Shape shape = like_scores();
    const int64_t queries = shape[3], keys = shape[4];
    arrays_.fill(name, ElementType::kBool, shape,
                 [&](size_t i) { return i % keys / 128 != 1 && random_() % 8; });
    const auto allocate = [&](const char* part, int64_t lines, int64_t columns) {
      arrays_.allocate(name + part, kInt32, {shape[0], shape[1], shape[2], lines, columns});
    };
    allocate("_marks", ceil_div<int64_t>(queries, attn::kMarkedSide),
             ceil_div<int64_t>(keys, attn::kMarkedSide));
    allocate("_bits", ceil_div<int64_t>(keys, attn::kWordBits), queries);
    allocate("_transposed", ceil_div<int64_t>(queries, attn::kWordBits), keys);
    std::string unused;
    const auto packed =
        arrays_.pick({name + "_marks", name + "_bits", name + "_transposed"}, unused);
    ffi::throw_if_failed(attn::launch_pack_mask(
        ffi::decode_pack_mask(arrays_.pick({name}, unused), packed), nullptr));
  }

  template <class Decode>
  auto decoded(Decode decode, const char* schedule, std::vector<std::string> operands,
               const std::vector<std::string>& results) const {
    operands.insert(
        operands.end(),
        {"query", "key", "value", "scale", "sink", "query_offset", "lengths", "bias", "where_marks",
         "where_bits", "where_transposed", "dropout_mask_bits", "dropout_mask_transposed"});
    std::string names;
    const ffi::Buffers inputs = arrays_.pick(operands, names),
                       outputs = arrays_.pick(results, names += "->");
    ffi::AttentionAttributes attributes = attributes_;
    attributes.operands = names;
    attributes.schedule = schedule;
    return decode(attributes, inputs, outputs);
  }

  void forward(const std::vector<std::string>& results) const {
    const char* schedule = has_few_queries_ ? "few_queries" : "tiles";
    ffi::throw_if_failed(
        attn::launch_forward(decoded(ffi::decode_attention, schedule, {}, results), nullptr));
  }

  void backward() {
    const int pieces = one_of({1, 2});
    arrays_.allocate("scratch", kFloat32,
                     {kSequences, kKeyHeads, kMembers, attn::kScratchLines,
                      round_up(queries_, attn::kScratchRows)});
    arrays_.allocate("d_query", type_, of_queries(depth_));
    arrays_.allocate("d_key", pieces > 1 ? kFloat32 : type_, of_keys(pieces, depth_));
    arrays_.allocate("d_value", pieces > 1 ? kFloat32 : type_, of_keys(pieces, value_depth_));
    if (Shape shape = bias_shape_; !shape.empty()) {
      if (shape[3] != queries_) shape[3] = attn::kBiasRowStep;
      if (shape[4] != keys_) shape[4] = attn::kBiasColumnStep;
      arrays_.allocate("d_bias", one_of({kFloat32, type_}), shape);
    }
    const attn::Backward problem =
        decoded(ffi::decode_attention_grad, "tiles",
                {"output", "remainder", "max", "log_sum", "d_output", "d_lse"},
                {"scratch", "d_query", "d_key", "d_value", "d_scale", "delta", "d_bias"});
    ffi::throw_if_failed(attn::launch_backward(problem, nullptr));
  }

  std::mt19937 random_;
  Arrays arrays_;
  ffi::AttentionAttributes attributes_;
  ElementType type_;
  int depth_, value_depth_, queries_, keys_;
  bool has_few_queries_;
  Shape bias_shape_;
};

// To within a few roundings of bfloat16, by the whole array's norm. A NaN never agrees.
bool agree(const std::vector<float>& a, const std::vector<float>& b) {
  double error = 0, size = 0;
  for (size_t i = 0; i < a.size(); ++i)
    error += std::pow(a[i] - b[i], 2), size += std::pow(b[i], 2);
  return std::sqrt(error) <= std::sqrt(size) / 64 + 1e-5 * std::sqrt(a.size());
}

}  // namespace

int main(int count, char** arguments) {
  const int share = count == 3 ? std::atoi(arguments[1]) : 0,
            shares = count == 3 ? std::atoi(arguments[2]) : 1;
  if ((count != 1 && count != 3) || share < 0 || share >= shares) {
    std::fprintf(stderr, "usage: attention_check [SHARE SHARES]\n");
    return 2;
  }
  int passed = 0, failed = 0;
  for (int number = share; number < Case::kCount; number += shares) {
    const auto own = Case(number, false).run(), portable = Case(number, true).run();
    bool is_right = true;
    for (const auto& [name, values] : own) {
      const bool in_pieces = name == "output in pieces";
      if (agree(values, portable.at(name)) && (!in_pieces || agree(values, own.at("output"))))
        continue;
      std::printf("case %d: %s differs\n", number, name.c_str());
      is_right = false;
    }
    ++(is_right ? passed : failed);
  }
  std::printf("%d passed, %d failed\n", passed, failed);
  return failed > 0;
}
