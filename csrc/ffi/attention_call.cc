#include "ffi/attention_call.h"

#include <algorithm>
#include <tuple>

#include "ffi/named_buffers.h"

namespace jax_softmax::ffi {
namespace {

namespace attn = cuda::attention;

constexpr int64_t kMostPieces = 1 << 16;

int checked_size(const Buffer& buffer, int64_t size, int64_t most, std::string_view what) {
  if (size < 1 || size > most) {
    refuse(buffer.name, " of shape ", describe(buffer.shape), " must have from 1 to ",
           std::to_string(most), " ", what);
  }
  return static_cast<int>(size);
}

Shape followed_by(Shape shape, std::initializer_list<int64_t> sizes) {
  shape.insert(shape.end(), sizes);
  return shape;
}

// The kernels move 16 bytes at a time.
void* aligned_data(const Buffer& buffer) {
  if (reinterpret_cast<uintptr_t>(buffer.data) % 16)
    refuse(buffer.name, " is not aligned to 16 bytes");
  return buffer.data;
}

// Reads a call's buffers against the shapes of its queries and keys.
class AttentionCall {
 public:
  AttentionCall(const AttentionAttributes& attributes, Buffers inputs, Buffers outputs) {
    std::tie(operands, results) =
        name_both(attributes.operands, std::move(inputs), std::move(outputs));
    read_attributes(attributes);
    read_arrays();
    read_options();
  }

  NamedBuffers operands{"operand"}, results{"result"};
  attn::Inputs in;

  // The batch axes and the key heads, and then `sizes`.
  Shape shape_with(std::initializer_list<int64_t> sizes) const {
    return followed_by(groups_, sizes);
  }

  // [groups..., tokens, heads of a group, depth]
  attn::Tokens tokens(const Buffer& buffer, int count, int heads, int depth,
                      ElementType type) const {
    buffer.expect_type(type);
    buffer.expect_shape(shape_with({count, heads, depth}));
    return {aligned_data(buffer), buffer.storage_type(), count, heads * in.key.heads, depth};
  }
  attn::Tokens of_queries(const Buffer& buffer, int depth) const {
    return tokens(buffer, in.query.tokens, in.members, depth, type_);
  }
  float* for_each_row(const std::optional<Buffer>& buffer) const {
    return buffer ? buffer->floats(shape_with({in.query.tokens, in.members})) : nullptr;
  }

  attn::Residuals residuals(const Buffer& max, NamedBuffers& others) const {
    return {for_each_row(max), for_each_row(others.take("log_sum")),
            of_queries(others.take("remainder"), in.value.depth)};
  }

  // It is float32, or has the queries' type.
  bool is_float32(const Buffer& buffer) const {
    if (buffer.type != ElementType::kFloat32) buffer.expect_type(type_);
    return buffer.type == ElementType::kFloat32;
  }

  // The size of one of a buffer's `own_axes`, which follow the groups' axes.
  int64_t own_size(const Buffer& buffer, size_t own_axes, size_t axis) const {
    expect_own_axes(buffer, own_axes);
    return buffer.shape[groups_.size() + axis];
  }

  attn::BiasGradient bias_gradient(const Buffer& buffer) const {
    const auto side = [&](size_t axis, int full, int step) {
      const int64_t size = own_size(buffer, 3, axis);
      if (size != full && size != step) {
        refuse(buffer.name, " must have ", std::to_string(full), " or ", std::to_string(step),
               " entries along an axis of the scores, not shape ", describe(buffer.shape));
      }
      return static_cast<int>(size);
    };
    attn::BiasGradient result;
    result.data = buffer.data;
    result.is_float32 = is_float32(buffer);
    result.rows = side(1, in.query.tokens, attn::kBiasRowStep);
    result.columns = side(2, in.key.tokens, attn::kBiasColumnStep);
    result.owners = result.sharers = 1;
    const Shape heads = shape_with({in.members});
    const int matrices = matrix_count(buffer, heads.size());
    int64_t head_stride = 1, matrix_stride = 1;
    for (size_t axis = heads.size(); axis-- > 0;) {
      const bool is_owned = buffer.shape[axis] == heads[axis];
      (is_owned ? result.owners : result.sharers) *= heads[axis];
      add_axis(buffer, is_owned ? result.head_of_owner : result.head_of_sharer, heads[axis],
               head_stride);
      if (is_owned) add_axis(buffer, result.matrix_of_owner, heads[axis], matrix_stride);
      head_stride *= heads[axis];
      matrix_stride *= buffer.shape[axis];
    }
    if (matrices != result.owners) {
      result.zeroed_bytes =
          count_elements(buffer.shape, 0, buffer.shape.size()) * size_of(buffer.storage_type());
    }
    return result;
  }

  void expect_none_left() const {
    operands.expect_none_left();
    results.expect_none_left();
  }

 private:
  void read_attributes(const AttentionAttributes& attributes) {
    in.softcap = checked_softcap(attributes.softcap);
    if (std::isnan(attributes.fill)) refuse("fill must not be NaN");
    if (std::min(attributes.left, attributes.right) < -1 ||
        std::max(attributes.left, attributes.right) > INT32_MAX) {
      refuse("left and right must be from -1 to 2**31 - 1");
    }
    in.left = attributes.left;
    in.right = attributes.right;
    in.fill = attributes.fill;
    in.mask_is_added = attributes.mask_is_added;
    in.is_portable = attributes.portable;
  }

  void read_arrays() {
    const Buffer query = operands.take("query"), key = operands.take("key"),
                 value = operands.take("value");
    query.expect_rank_at_least(4);
    if (query.type != ElementType::kFloat16) query.expect_type(ElementType::kBFloat16);
    type_ = query.type;
    groups_.assign(query.shape.begin(), query.shape.end() - 3);
    const auto tokens_of = [&](const Buffer& buffer) {
      return checked_size(buffer, own_size(buffer, 3, 0), attn::kLongestSequence, "tokens");
    };
    const auto depth_of = [&](const Buffer& buffer) {
      const int depth =
          checked_size(buffer, own_size(buffer, 3, 2), attn::kDeepest, "entries a row");
      if (depth % attn::kDepthStep)
        refuse("the depth of ", buffer.name, " must be a multiple of 8");
      return depth;
    };
    const int depth = depth_of(query), queries = tokens_of(query), keys = tokens_of(key);
    const int64_t members = own_size(query, 3, 1),
                  groups = count_elements(groups_, 0, groups_.size());
    checked_size(query, groups * members, attn::kLongestSequence, "heads over all sequences");
    in.members = members;
    in.key.heads = groups_.back();
    in.sequences = groups / groups_.back();
    in.query = tokens(query, queries, in.members, depth, type_);
    in.key = tokens(key, keys, 1, depth, type_);
    in.value = tokens(value, keys, 1, depth_of(value), type_);
  }

  void read_options() {
    in.scale = per_head<float>(operands.take("scale"), ElementType::kFloat32, 0);
    in.sink = per_head<float>(operands.take_if_present("sink"), ElementType::kFloat32, 1);
    in.query_offset =
        per_head<int32_t>(operands.take_if_present("query_offset"), ElementType::kInt32, 0);
    in.lengths = per_head<int32_t>(operands.take_if_present("lengths"), ElementType::kInt32, 0);
    if (const auto bias = operands.take_if_present("bias")) {
      in.bias = {aligned_data(*bias),
                 is_float32(*bias),
                 head_map(*bias, 3),
                 matrix_count(*bias, groups_.size() + 1),
                 full_or_one(*bias, 1, in.query.tokens),
                 full_or_one(*bias, 2, in.key.tokens)};
    }
    if (const auto bits = operands.take_if_present("where_bits")) {
      in.where = packed_mask(*bits, operands.take_if_present("where_transposed"));
      in.where.marks =
          words(operands.take("where_marks"), *bits, ceil_div(in.query.tokens, attn::kMarkedSide),
                ceil_div(in.key.tokens, attn::kMarkedSide));
    }
    if (const auto bits = operands.take_if_present("dropout_mask_bits")) {
      in.dropout = packed_mask(*bits, operands.take_if_present("dropout_mask_transposed"));
    }
  }

  void expect_own_axes(const Buffer& buffer, size_t count) const {
    if (buffer.shape.size() != groups_.size() + count) {
      refuse(buffer.name, " must have rank ", std::to_string(groups_.size() + count),
             ", not shape ", describe(buffer.shape));
    }
  }

  int full_or_one(const Buffer& buffer, size_t axis, int full) const {
    const int64_t size = own_size(buffer, 3, axis);
    if (size != full && size != 1) {
      refuse(buffer.name, " of shape ", describe(buffer.shape),
             " does not broadcast to the scores");
    }
    return static_cast<int>(size);
  }

  static int matrix_count(const Buffer& buffer, size_t axes) {
    return checked_size(buffer, count_elements(buffer.shape, 0, axes), INT32_MAX, "heads");
  }

  static void add_axis(const Buffer& buffer, RowMap& map, int64_t size, int64_t stride) {
    if (!map.add_axis(size, stride))
      refuse(buffer.name, " switches too often between broadcast and full axes");
  }

  // If the buffer has axes of its own, the first is the members'.
  attn::HeadMap head_map(const Buffer& buffer, size_t own_axes) const {
    expect_own_axes(buffer, own_axes);
    matrix_count(buffer, groups_.size() + (own_axes > 0));
    attn::HeadMap map;
    int64_t stride = own_axes ? buffer.shape[groups_.size()] : 1;
    map.member_stride = stride > 1 && stride == in.members;
    for (size_t axis = groups_.size(); axis-- > 0; stride *= buffer.shape[axis]) {
      add_axis(buffer, map.groups, groups_[axis], buffer.shape[axis] == groups_[axis] ? stride : 0);
    }
    return map;
  }

  template <class Entry>
  attn::PerHead<Entry> per_head(const std::optional<Buffer>& buffer, ElementType type,
                                size_t own_axes) const {
    if (!buffer) return {};
    buffer->expect_type(type);
    return {static_cast<const Entry*>(buffer->data), head_map(*buffer, own_axes)};
  }

  attn::WordMatrices words(const Buffer& buffer, const Buffer& bits, int lines, int columns) const {
    buffer.expect_type(ElementType::kInt32);
    const attn::WordMatrices matrices{static_cast<const uint32_t*>(buffer.data),
                                      full_or_one(buffer, 1, lines),
                                      full_or_one(buffer, 2, columns)};
    buffer.expect_shape(followed_by({bits.shape.begin(), bits.shape.end() - 2},
                                    {matrices.lines, matrices.columns}));
    return matrices;
  }

  attn::PackedMask packed_mask(const Buffer& bits, const std::optional<Buffer>& transposed) const {
    const int queries = in.query.tokens, keys = in.key.tokens;
    attn::PackedMask mask;
    mask.heads = head_map(bits, 3);
    mask.bits = words(bits, bits, ceil_div(keys, attn::kWordBits), queries);
    if (transposed)
      mask.transposed = words(*transposed, bits, ceil_div(queries, attn::kWordBits), keys);
    return mask;
  }

  Shape groups_;
  ElementType type_;
};

bool packs_heads(std::string_view schedule) {
  return parse_name<int>("schedule", schedule, {"tiles", "few_queries"}) == 1;
}

}  // namespace

attn::Forward decode_attention(const AttentionAttributes& attributes, Buffers operands,
                               Buffers results) {
  AttentionCall call(attributes, std::move(operands), std::move(results));
  attn::Forward problem;
  const attn::Inputs& in = problem.in = call.in;
  const int64_t rows_of_group = int64_t{in.query.tokens} * in.members;
  problem.packs_heads = packs_heads(attributes.schedule);
  if (problem.packs_heads && rows_of_group > attn::kLongestSequence)
    refuse("there are too many queries for few_queries");
  problem.output = call.of_queries(call.results.take("output"), in.value.depth);
  problem.lse = call.for_each_row(call.results.take("lse"));
  if (const auto max = call.results.take_if_present("max")) {
    problem.residuals = call.residuals(*max, call.results);
  } else if (const auto scratch = call.results.take_if_present("scratch")) {
    problem.pieces = checked_size(*scratch, call.own_size(*scratch, 2, 0), kMostPieces, "pieces");
    scratch->floats(call.shape_with({problem.pieces, rows_of_group * (in.value.depth + 2)}));
    problem.scratch = static_cast<float*>(aligned_data(*scratch));
  }
  call.expect_none_left();
  return problem;
}

attn::Backward decode_attention_grad(const AttentionAttributes& attributes, Buffers operands,
                                     Buffers results) {
  AttentionCall call(attributes, std::move(operands), std::move(results));
  attn::Backward problem;
  const attn::Inputs& in = problem.in = call.in;
  if (packs_heads(attributes.schedule)) refuse("the gradient's schedule must be tiles");
  problem.output = call.of_queries(call.operands.take("output"), in.value.depth);
  problem.d_output = call.of_queries(call.operands.take("d_output"), in.value.depth);
  problem.residuals = call.residuals(call.operands.take("max"), call.operands);
  problem.d_lse = call.for_each_row(call.operands.take_if_present("d_lse"));

  const Buffer scratch = call.results.take("scratch");
  scratch.floats(call.shape_with({in.members, attn::kScratchLines, problem.padded_queries()}));
  problem.scratch = static_cast<float*>(aligned_data(scratch));
  problem.d_query = call.of_queries(call.results.take("d_query"), in.query.depth);
  problem.d_scale = call.for_each_row(call.results.take_if_present("d_scale"));
  problem.delta = call.for_each_row(call.results.take_if_present("delta"));
  if (const auto d_key = call.results.take_if_present("d_key")) {
    for (const attn::PackedMask& mask : {in.where, in.dropout}) {
      if (mask.bits.data && !mask.transposed.data)
        refuse("d_key needs each mask's transposed bits");
    }
    call.is_float32(*d_key);
    const int pieces = checked_size(*d_key, call.own_size(*d_key, 3, 1), in.members, "pieces");
    problem.d_key = call.tokens(*d_key, in.key.tokens, pieces, in.key.depth, d_key->type);
    problem.d_value = call.tokens(call.results.take("d_value"), in.key.tokens, pieces,
                                  in.value.depth, d_key->type);
  }
  if (const auto d_bias = call.results.take_if_present("d_bias"))
    problem.d_bias = call.bias_gradient(*d_bias);
  call.expect_none_left();
  return problem;
}

attn::MaskPacking decode_pack_mask(Buffers operands, Buffers results) {
  if (operands.size() != 1) refuse("expected 1 operand, not ", std::to_string(operands.size()));
  const bool transposes = has_optional_last(results, 2, "results");
  name_buffers(operands, {"the mask"});
  name_buffers(results, {"the marks", "the bits", "the transposed bits"});
  const Buffer& mask = operands[0];
  mask.expect_type(ElementType::kBool);
  mask.expect_rank_at_least(2);
  const Shape heads(mask.shape.begin(), mask.shape.end() - 2);

  attn::MaskPacking problem;
  problem.mask = static_cast<const uint8_t*>(mask.data);
  problem.heads = checked_size(mask, count_elements(heads, 0, heads.size()), INT32_MAX, "heads");
  const int queries = problem.queries =
      checked_size(mask, mask.shape[heads.size()], attn::kLongestSequence, "queries");
  const int keys = problem.keys =
      checked_size(mask, mask.shape.back(), attn::kLongestSequence, "keys");
  const auto words = [&](const Buffer& result, int lines, int columns) {
    result.expect_type(ElementType::kInt32);
    result.expect_shape(followed_by(heads, {lines, columns}));
    return static_cast<uint32_t*>(result.data);
  };
  problem.marks =
      words(results[0], ceil_div(queries, attn::kMarkedSide), ceil_div(keys, attn::kMarkedSide));
  problem.bits = words(results[1], ceil_div(keys, attn::kWordBits), queries);
  if (transposes) problem.transposed = words(results[2], ceil_div(queries, attn::kWordBits), keys);
  return problem;
}

}  // namespace jax_softmax::ffi
