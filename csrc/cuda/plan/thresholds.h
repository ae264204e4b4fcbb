// Where the planner changes its choice. Each was measured on an H100 or an H200.
// Sizes in bytes count every input. The limits that a kernel is compiled for are in instances.h.
#pragma once

namespace jax_softmax::cuda {

inline constexpr int kKB = 1024;

// The shape of a tile that is held by pack. With two inputs, `second_input` percent is added to
// each size that is marked *.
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
  // For rows narrower than a warp's share. Smaller blocks leave a multiprocessor sooner.
  int narrow_threads = 128;
  // Every group of multiprocessors can hold a cluster of this size, but not each a larger one.
  int portable_cluster = 8;
  // Below this a part saves less time than meeting the others costs.
  int smallest_part = 8 * kKB;

  // span

  // A block's run, or that of each input where rows are held. Larger blocks end less evenly.
  int span_bytes = 8 * kKB;
  // On each multiprocessor, before a block's run grows to that size.
  int span_blocks = 4;
  // That a multiprocessor must have room for.
  int fewest_span_blocks = 2;
  // A tile's lines are copied one by one, and should be long. A slab up to this size stays whole.
  int span_tile_bytes = 32 * kKB;
  // Where rows are held, a thread's set-up is a large share of its work.
  int held_span_threads = 64;
  // The longest rows along another axis whose tiles go this way: if they are held but their lines
  // are skewed, and if they are not held.
  int longest_span_tile_16_bit = 32, longest_span_tile_32_bit = 16, longest_walked_tile = 40;
  // A thread's entries of a row that it does not hold in registers.
  int span_entries = 64;
  // Under this many packs, a ragged row would leave too many of a warp's lanes without one.
  // Options make single entries dearer, so they end the span schedule sooner.
  int fewest_ragged_packs_16_bit = 24, fewest_ragged_packs_32_bit = 12;
  int fewest_ragged_packs_with_options = 8;
  // The same for 16-bit rows that either schedule would hold in registers.
  int fewest_held_ragged_packs = 16;

  // warp, block and block_cluster

  // Two loads a thread keep enough bytes in flight. With options a thread takes all that it can,
  // to spread the cost of a row's set-up.
  int plain_slots = 2;
  // A problem is small if all its threads can run at once in this share of the GPU, in eighths.
  int one_wave_eighths = 3;
  // Rows on each multiprocessor up to which a block is faster than any schedule that starts later.
  int few_rows = 2;
  // Threads of a block_cluster part.
  int cluster_part_threads = 256;
  // Above this many threads, a block takes more slots.
  int largest_busy_block = 384;
  // The threads of a block_cluster that a multiprocessor runs at once, with one input and with two.
  int light_cluster_threads = 1536, heavy_cluster_threads = 1024;
  // If a row fills less than this percentage of a small block's slots, one warp stages it.
  int emptiest_block = 72;
  // A block is better for a row of no more packs than this.
  int fewest_cluster_packs = 1024;
  // From here on, shared memory is faster for a row with options that gains little from registers.
  int narrowest_staged_row = 16 * kKB;
  // Up to this many parts, such a small gain still beats shared memory.
  int largest_small_gain_cluster = 4;
  // How far ahead parts with options are fetched into L2, in halves of a block on each
  // multiprocessor.
  int block_cluster_ahead = 2;

  // staged, cluster and split

  // Five or more such blocks fit a multiprocessor, and some are loading while others compute.
  int part_bytes = 40 * kKB;
  // With one input, a thread has twice the entries in as many bytes, and smaller parts pay.
  int light_part_bytes = 24 * kKB;
  // Blocks on a multiprocessor when a thread's set-up is dear, and parts are therefore larger.
  int heavy_blocks = 3;
  // Packs for each thread: when its block has a multiprocessor alone, as a rule, and if it is dear.
  int packs_when_alone = 3, usual_packs = 4, heavy_packs = 12;
  // A cluster whose parts are larger idles memory for longer than other schedules do.
  int largest_cluster_part = 136 * kKB;
  // A cluster that leaves most of the GPU idle beats a split launch only up to this part.
  int largest_lone_cluster_part = 64 * kKB;
  // A split row may be this much larger than its parts' shared memory, in percent, if one more row
  // is then on the chip. That pays if it has no more than so many already.
  int split_overflow = 16, few_split_rows = 7;
  // A split part reads each other part's summary at about the cost of this much input.
  int bytes_per_summary = 512;

  // stream, stream_cluster and two_pass

  // Packs for each thread, to pay for its set-up. A summary's merge needs more than an output does.
  // Without options, an output counts the packs of every input.
  int summary_packs = 32, output_packs = 8;
  // Options make the set-up for an output this many times dearer.
  int options_factor = 4;
  // A plain row of fewer packs is faster with half the threads, which read half a line at once.
  int fewest_packs_by_line = 64;
  // Where a second warp for each plain row would just fill the GPU, it needs this many to pay off.
  int two_warp_packs = 256;
  // Of each block that a multiprocessor has room for, the threads that a wave of clusters may count
  // on. Clusters cannot use every place.
  int busy_threads_in_clusters = 192;
  // A plain kernel that would take up to this many waves of blocks takes one instead.
  int few_waves = 2;
  // A summary takes one wave of blocks if that leaves each row this many threads.
  int fewest_sharers = 144;
  // On shorter rows, fetching the first packs early costs more instructions than it saves time.
  int fewest_prefetching_lanes = 16;
  // Above this, the parts of too few clusters are slower than a second launch.
  int largest_summary_part = 128 * kKB;

  // columns, columns_cluster and columns_two_pass

  // Tiles that are not held are cut into parts until each multiprocessor gets this many blocks.
  int tile_blocks = 6;
  // A thread's lines of a tile that is streamed by pack.
  int streamed_lines = 64;
  // For each multiprocessor, before such threads stop sharing rows. That is a few waves.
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
  // Of a tile that is held by pack. Where lines start within a sector, neighbouring tiles both
  // touch it, so tiles are wider.
  int held_tile_rows = 64, ragged_tile_rows = 128;
  // Two lanes of a skewed tile repeat its neighbours' work, so it takes no fewer than this.
  int fewest_skewed_lanes = 6;
  // Up to this size of its packs, a thread has its 16-bit rows to itself, and merges nothing.
  int largest_lone_strip = 416;
  // If a thread has less of each of its rows than this, a skewed tile is faster by entry.
  int fewest_skewed_bytes = 8;
  // A thread's bytes of a tile that is taken by entry.
  int tile_bytes_by_entry = 128;
  // A line of a tile that is taken by entry. Its two ends are written in pieces.
  int line_bytes_by_entry = 256;
  // A tile of a smaller slab would leave most of a block idle.
  int smallest_slab = 4 * kKB;
};

}  // namespace jax_softmax::cuda
