// The limits at which the planner changes its choice, each measured on an H100 or an H200. Sizes in
// bytes count every input. The limits that a kernel is compiled for are in instances.h, and the
// glossary in docs/architecture.md defines pack, slot, part, tile, wave and the other terms.
#pragma once

namespace jax_softmax::cuda {

inline constexpr int kKB = 1024;

// Sizes in bytes for a tile that is held in shared memory and read in packs. With two inputs,
// `second_input` percent is added to each size that is marked *.
struct HeldTileSizes {
  int grown_tile;     // * A tile of short rows takes more rows, up to this size.
  int part;           // * A block's share of a tile, as a rule.
  int portable_part;  // Up to this size, a portable cluster beats twice as many smaller parts.
  int wide_part;      // * A tile takes fewer rows if the largest cluster's parts would be larger.
  int thread_bytes;   // * A thread pays for a merge once for each of its rows.
  int second_input;
};

struct Thresholds {
  int usual_threads = 256;
  // The block size when a warp has several rows. Small blocks free their place sooner.
  int narrow_threads = 128;
  // The largest cluster that fits in every group of multiprocessors.
  int portable_cluster = 8;
  // A smaller part saves less time than merging with the other parts costs.
  int smallest_part = 8 * kKB;

  // span

  // The bytes that a block copies at once (of each input, if rows are held). Larger blocks finish
  // at more uneven times.
  int span_bytes = 8 * kKB;
  // Blocks copy less than that until each multiprocessor has this many.
  int span_blocks = 4;
  // The schedule is refused if a multiprocessor has shared memory for fewer blocks than this.
  int fewest_span_blocks = 2;
  // A slab up to this size is not cut into tiles, whose shorter lines are slower to copy.
  int span_tile_bytes = 32 * kKB;
  // The block size if rows are held. It is small because each thread has a costly set-up.
  int held_span_threads = 64;
  // Along another axis, `span` takes tiles of rows up to these lengths. The first two are for held
  // rows whose lines are skewed, and the third is for rows that are not held.
  int longest_span_tile_16_bit = 32, longest_span_tile_32_bit = 16, longest_walked_tile = 40;
  // The most entries of a row that one thread takes, if it does not hold them in registers.
  int span_entries = 64;
  // A ragged row (one that starts or ends within a pack) of fewer packs goes to `span`, since it
  // would leave many lanes of a warp idle. Options make `span` slower, so their limit is lower.
  int fewest_ragged_packs_16_bit = 24, fewest_ragged_packs_32_bit = 12;
  int fewest_ragged_packs_with_options = 8;
  // The same for 16-bit rows that either schedule would hold in registers.
  int fewest_held_ragged_packs = 16;

  // warp, block and block_cluster

  // The slots of a thread without options: two loads keep memory busy. With options a thread takes
  // all the slots that it can, to spread the cost of a row's set-up.
  int plain_slots = 2;
  // A problem is small if all its threads can run at once in this share of the GPU, in eighths.
  int one_wave_eighths = 3;
  // With up to this many rows for each multiprocessor, `block` wins because it starts soonest.
  int few_rows = 2;
  // The size of each block in a block_cluster.
  int cluster_part_threads = 256;
  // The same for many rows with typed options. Smaller blocks wait less at their barriers.
  int typed_cluster_part_threads = 128;
  // A block that would need more threads than this gives each thread more slots instead.
  int largest_busy_block = 384;
  // The threads of a block_cluster that a multiprocessor runs at once, with one input and with two.
  int light_cluster_threads = 1536, heavy_cluster_threads = 1024;
  // A row that fills less than this percentage of a small block's slots goes to `staged` instead.
  int emptiest_block = 72;
  // block_cluster is considered only for rows of more packs than this.
  int fewest_cluster_packs = 1024;
  // Rows of this size or more go to shared memory if they have options and `gains_from_registers`
  // is false.
  int narrowest_staged_row = 16 * kKB;
  // Under a typed softcap such an op takes so many registers that wider rows go there too.
  int widest_capped_row_in_registers = 4 * kKB;
  // A call that gains only a little from registers takes a block_cluster of at most this size.
  int largest_small_gain_cluster = 4;
  // With options, a block prefetches into L2 the part of a later block. This is how much later, in
  // halves of the number of multiprocessors.
  int block_cluster_ahead = 2;

  // staged, cluster and split

  // A block's share of a row. Five or more such blocks fit in a multiprocessor, so some load while
  // others compute.
  int part_bytes = 40 * kKB;
  // The same for a plain op with one input, which has twice the entries in as many bytes.
  int light_part_bytes = 24 * kKB;
  // The blocks on a multiprocessor if `is_arithmetic_heavy`. Larger parts spread the set-up.
  int heavy_blocks = 3;
  // Packs for each thread: if its block has a multiprocessor to itself, in the usual case, and if
  // `is_arithmetic_heavy`.
  int packs_when_alone = 3, usual_packs = 4, heavy_packs = 12;
  // Under typed options beyond a scale: a block's largest share of a row, and a thread's packs if
  // the op takes exponentials.
  int typed_part_bytes = 54 * kKB, typed_packs = 6;
  // With larger parts, memory is idle for so long that another schedule beats a cluster.
  int largest_cluster_part = 136 * kKB;
  // The same limit if rows are so few that the clusters leave most of the GPU idle.
  int largest_lone_cluster_part = 64 * kKB;
  // A split row may exceed its parts' shared memory by `split_overflow` percent, which is read
  // twice, if one more row then fits on the chip. That pays only if at most `few_split_rows` fit
  // already.
  int split_overflow = 16, few_split_rows = 7;
  // A split part reads each other part's summary at about the cost of this much input.
  int bytes_per_summary = 512;

  // stream, stream_cluster and two_pass

  // The packs that a thread needs to pay for its set-up, when it summarises and when it only writes
  // outputs. Without options, `output_packs` counts the packs of all inputs together.
  int summary_packs = 32, output_packs = 8;
  // With options beyond a scale, a thread that writes outputs needs this many times more packs.
  int options_factor = 4;
  // A plain row of this many packs gets at least 8 threads, which read a 128-byte line at once. A
  // shorter one is faster with 4.
  int fewest_packs_by_line = 64;
  // If two warps a row would just fill the GPU, a plain row gets them only with this many packs.
  int two_warp_packs = 256;
  // Clusters cannot use every place on the GPU. So in sizing a wave of clusters, each block that a
  // multiprocessor has room for counts as only this many threads.
  int busy_threads_in_clusters = 192;
  // A plain kernel that would take up to this many waves of blocks takes one instead.
  int few_waves = 2;
  // A summary is planned as a single wave if each row then still has this many threads.
  int fewest_sharers = 144;
  // A row with fewer threads does not prefetch its first packs: that would cost more than it saves.
  int fewest_prefetching_lanes = 16;
  // If clusters are too few to make parts smaller than this, two_pass is faster.
  int largest_summary_part = 128 * kKB;

  // columns, columns_cluster and columns_two_pass

  // Tiles that are not held are cut into parts until each multiprocessor gets this many blocks.
  int tile_blocks = 6;
  // The lines that each thread takes of a tile that is streamed in packs.
  int streamed_lines = 64;
  // Threads share a streamed row only until each multiprocessor has this many, which is a few
  // waves.
  int streamed_threads = 2048;
  // What goes through shared memory at a time, when a tile is not held.
  int round_bytes = 32 * kKB;
  // Tiles that are held by pack. In one run, a tile is a whole slab of skewed lines.
  HeldTileSizes aligned_16_bit = {12 * kKB, 40 * kKB, 72 * kKB, 32 * kKB, 128, 0};
  HeldTileSizes skewed_16_bit = {16 * kKB, 36 * kKB, 92 * kKB, 28 * kKB, 128, 50};
  HeldTileSizes one_run_16_bit = {16 * kKB, 40 * kKB, 0, 92 * kKB, 144, 50};
  HeldTileSizes aligned_32_bit = {16 * kKB, 64 * kKB, 80 * kKB, 68 * kKB, 96, 0};
  HeldTileSizes skewed_32_bit = {40 * kKB, 56 * kKB, 104 * kKB, 68 * kKB, 96, 0};
  int widest_tile_lanes = 128;
  // The usual rows of a tile that is held in packs. If lines start within a 32-byte sector, two
  // neighbouring tiles both read that sector, so tiles are wider.
  int held_tile_rows = 64, ragged_tile_rows = 128;
  // Two lanes of a skewed tile repeat its neighbours' work, so it takes no fewer than this.
  int fewest_skewed_lanes = 6;
  // If a pack of 16-bit rows is no larger than this, one thread takes all of it and merges nothing.
  int largest_lone_strip = 416;
  // If a thread would get fewer bytes of each row of a skewed tile, it reads single entries.
  int fewest_skewed_bytes = 8;
  // The bytes that each thread takes of a tile that is read in single entries.
  int tile_bytes_by_entry = 128;
  // The usual length of such a tile's lines. Their ends are written in parts of a pack.
  int line_bytes_by_entry = 256;
  // A smaller slab goes to `span`, since its tile would leave most of a block idle.
  int smallest_slab = 4 * kKB;
};

}  // namespace jax_softmax::cuda
