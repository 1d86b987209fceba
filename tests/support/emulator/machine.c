// Runs the steps of ptx.py, a warp at a time, and checks every access to memory.
//
// Programs run one after another, and each warp runs from one barrier to the next. Races are found
// by what could happen, not by what this order gives: every element remembers who last read and
// wrote it and when, and two accesses need a barrier between them unless one thread made both.
#include <setjmp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define LANES 32
#define ALL_LANES 0xffffffffu
#define FOR_LANES(lane, lanes) \
  for (uint32_t left = (lanes), lane; left && (lane = __builtin_ctz(left), 1); left &= left - 1)

typedef uint64_t Register[LANES];
enum { THREAD, LANE, PROGRAM_X, PROGRAM_Y, PROGRAM_Z };  // The first registers.
enum { COMPUTE, LOAD, STORE, ATOMIC_ADD, SHUFFLE, BRANCH, BARRIER, WARP_BARRIER, RETURN };

typedef struct {
  void (*compute)(uint64_t *, const uint64_t *, const uint64_t *, const uint64_t *, const uint64_t *);
  int32_t operands[4];  // An access has a base, an offset and a value; a shuffle a value and a lane.
  int32_t kind, result;
  int32_t guard, is_negated;           // The predicate's register, or -1.
  int32_t target;                      // Where a branch leads.
  int32_t size, alignment, is_shared;  // Of an access, in bytes.
  int32_t acquires;                    // Whether an atomic sum orders earlier programs before it.
  int32_t is_issued, is_float64;       // How the step counts.
  int32_t line;                        // Its line in the PTX.
} Step;

// The accesses of one kind to an element that a later one might race with.
typedef struct {
  uint32_t time;  // 0 if there is none.
  int16_t who;    // A thread, or one of the next two.
  int16_t kind;
} Access;
#define SEVERAL_WARPS (-1)
#define SEVERAL_OF_WARP(warp) (-2 - (warp))

typedef struct { Access read, write; } History;

typedef struct {
  uint64_t begin, end;
  int64_t log_itemsize;
  History *histories;  // One for each element. `launch` allocates them.
} Buffer;

typedef struct {
  const Step *steps;
  const uint64_t *initial;
  Buffer *buffers;
  int64_t num_registers, num_buffers, num_warps, shared_bytes, grid[3];
  int64_t is_reversed;  // Whether programs and warps run from the last to the first.
  uint64_t issued, issued_float64;
  int64_t fault_line, fault_buffer;
  char fault[200];
} Launch;

typedef struct {
  Register *registers;
  int32_t next[LANES];  // Each lane's next step, while it is not running.
  uint32_t live;        // The lanes that have not returned.
  uint32_t synchronised;  // The time of its last barrier of either kind.
} Warp;

typedef struct {
  Launch *launch;
  Buffer shared;
  char *shared_memory;
  Warp warps[32];
  uint32_t time, program_began, last_barrier, acquired;
  jmp_buf on_fault;
} Machine;

static const char *const VERBS[] = {[LOAD] = "reads", [STORE] = "writes", [ATOMIC_ADD] = "adds to"};

#define FAIL(machine, step, ...)                                                 \
  do {                                                                           \
    snprintf(machine->launch->fault, sizeof machine->launch->fault, __VA_ARGS__); \
    machine->launch->fault_line = (step)->line;                                  \
    longjmp(machine->on_fault, 1);                                               \
  } while (0)

static inline int warp_of(int who) { return who >= 0 ? who / LANES : -2 - who; }

// Whether `earlier` is certain to be over before `thread` makes an access now.
static inline int is_ordered(const Machine *machine, Access earlier, int thread) {
  if (earlier.time < machine->program_began)
    return earlier.time == 0 ||
           (machine->acquired >= machine->program_began && machine->acquired < machine->last_barrier);
  if (earlier.time < machine->last_barrier || earlier.who == thread) return 1;
  int warp = thread / LANES;
  return warp_of(earlier.who) == warp && earlier.time < machine->warps[warp].synchronised;
}

// Adds an access to those that `record` stands for. Another program's stays, as nothing orders it.
static inline void note(const Machine *machine, Access *record, int kind, int thread) {
  int who = thread;
  if (!is_ordered(machine, *record, thread)) {
    if (record->time < machine->program_began) return;
    who = warp_of(record->who) == thread / LANES ? SEVERAL_OF_WARP(thread / LANES) : SEVERAL_WARPS;
  }
  *record = (Access){machine->time, who, kind};
}

static void fail_race(Machine *machine, const Step *step, const Buffer *buffer, Access earlier) {
  if (!step->is_shared) machine->launch->fault_buffer = buffer - machine->launch->buffers;
  const char *scope = earlier.time < machine->program_began ? "programs" : "threads";
  FAIL(machine, step, "race between %s: one %s %s memory that another %s", scope, VERBS[step->kind],
       step->is_shared ? "shared" : "global", VERBS[earlier.kind]);
}

// Threads that hold copies of a value may all store it, which `repeats` allows.
static inline void check_races(Machine *machine, const Step *step, const Buffer *buffer,
                               uint64_t address, int thread, int repeats) {
  uint64_t first = (address - buffer->begin) >> buffer->log_itemsize;
  uint64_t last = (address - buffer->begin + step->size - 1) >> buffer->log_itemsize;
  for (History *each = buffer->histories + first; each <= buffer->histories + last; each++) {
    int commutes = step->kind == each->write.kind &&
                   (step->kind == ATOMIC_ADD || (repeats && each->write.time >= machine->program_began));
    if (!commutes && !is_ordered(machine, each->write, thread))
      fail_race(machine, step, buffer, each->write);
    if (step->kind != LOAD && !is_ordered(machine, each->read, thread))
      fail_race(machine, step, buffer, each->read);
    note(machine, step->kind == LOAD ? &each->read : &each->write, step->kind, thread);
  }
}

static inline int holds(const Buffer *buffer, uint64_t address, int size) {
  return address >= buffer->begin && address < buffer->end && size <= buffer->end - address;
}

static inline uint64_t read_bytes(const void *place, int size) {
  return size == 8 ? *(uint64_t *)place : size == 4 ? *(uint32_t *)place
       : size == 2 ? *(uint16_t *)place : *(uint8_t *)place;
}

static void access_memory(Machine *machine, const Step *step, int warp, uint32_t lanes) {
  Launch *launch = machine->launch;
  Register *registers = machine->warps[warp].registers;
  const Buffer *buffer = step->is_shared ? &machine->shared : NULL;
  const char *space = step->is_shared ? "shared" : "global";
  int size = step->size;
  FOR_LANES(lane, lanes) {
    uint64_t address = registers[step->operands[0]][lane] + registers[step->operands[1]][lane];
    if (step->is_shared) address = (uint32_t)address;
    for (int at = 0; !buffer || !holds(buffer, address, size); buffer = launch->buffers + at++)
      if (step->is_shared || at == launch->num_buffers)
        FAIL(machine, step, "out of bounds: a thread %s %s memory", VERBS[step->kind], space);
    if (address & (step->alignment - 1))
      FAIL(machine, step, "misaligned: a thread %s %d bytes", VERBS[step->kind], step->alignment);
    char *place = step->is_shared ? machine->shared_memory + address : (char *)address;
    uint64_t old = read_bytes(place, size), value = registers[step->operands[2]][lane];
    int repeats = step->kind == STORE && old == read_bytes(&value, size);
    check_races(machine, step, buffer, address, warp * LANES + lane, repeats);
    if (step->kind == ATOMIC_ADD) value += old;
    if (step->acquires) machine->acquired = machine->time;
    if (step->kind != LOAD) memcpy(place, &value, size);
    registers[step->result][lane] = old;
  }
}

static inline int needs_whole_warp(const Step *step) {
  return step->kind == SHUFFLE || step->kind == BARRIER || step->kind == WARP_BARRIER;
}

// Returns the lanes to run next, and sets `at` to their step. The earliest step goes first, so that
// lanes meet again after a branch, but lanes wait for the others where the whole warp is needed.
static uint32_t choose_lanes(Machine *machine, const Warp *warp, int *at) {
  const Step *steps = machine->launch->steps;
  int first = warp->next[__builtin_ctz(warp->live)], earliest = INT32_MAX, are_together = 1;
  FOR_LANES(lane, warp->live) {
    int next = warp->next[lane];
    are_together &= next == first;
    if (next < earliest && !needs_whole_warp(steps + next)) earliest = next;
  }
  if (!are_together && earliest == INT32_MAX)
    FAIL(machine, steps + first, "divergent barrier: a warp's lanes wait at different places");
  *at = are_together ? first : earliest;
  uint32_t lanes = 0;
  FOR_LANES(lane, warp->live) lanes |= (uint32_t)(warp->next[lane] == *at) << lane;
  return lanes;
}

static inline uint32_t guarded_lanes(const Step *step, Register *registers) {
  if (step->guard < 0) return ALL_LANES;
  uint32_t lanes = 0;
  for (int lane = 0; lane < LANES; lane++) lanes |= (uint32_t)(registers[step->guard][lane] & 1) << lane;
  return step->is_negated ? ~lanes : lanes;
}

// Runs a warp up to a barrier and returns that, or up to its end and returns NULL.
static const Step *run_warp(Machine *machine, int index) {
  Launch *launch = machine->launch;
  Warp *warp = machine->warps + index;
  Register *registers = warp->registers, results;
  while (warp->live) {
    int at;
    uint32_t running = choose_lanes(machine, warp, &at);
    uint64_t count = __builtin_popcount(running);
    do {
      const Step *step = launch->steps + at++;
      const int32_t *operands = step->operands;
      uint32_t lanes = running & guarded_lanes(step, registers);
      launch->issued += count * step->is_issued;
      launch->issued_float64 += count * step->is_float64;
      if (needs_whole_warp(step) && lanes != ALL_LANES)
        FAIL(machine, step, "divergent barrier: only some of a warp's lanes reach it");
      switch (step->kind) {
        case COMPUTE:
          step->compute(lanes == ALL_LANES ? registers[step->result] : results, registers[operands[0]],
                        registers[operands[1]], registers[operands[2]], registers[operands[3]]);
          if (lanes != ALL_LANES) FOR_LANES(lane, lanes) registers[step->result][lane] = results[lane];
          break;
        case SHUFFLE:
          for (int lane = 0; lane < LANES; lane++)
            results[lane] = registers[operands[0]][registers[operands[1]][lane] % LANES];
          memcpy(registers[step->result], results, sizeof results);
          break;
        case BRANCH:
          if (lanes == running) {
            at = step->target;
          } else {
            FOR_LANES(lane, lanes) warp->next[lane] = step->target;
            running &= ~lanes;
          }
          break;
        case RETURN:
          warp->live &= ~lanes;
          running &= ~lanes;
          break;
        case WARP_BARRIER:
          warp->synchronised = ++machine->time;
          break;
        case BARRIER:
          FOR_LANES(lane, running) warp->next[lane] = at;
          return step;
        default:
          access_memory(machine, step, index, lanes);
      }
    } while (running && running == warp->live);
    FOR_LANES(lane, running) warp->next[lane] = at;
  }
  return NULL;
}

static inline int64_t in_order(const Launch *launch, int64_t turn, int64_t count) {
  return launch->is_reversed ? count - 1 - turn : turn;
}

static void run_program(Machine *machine, int64_t program) {
  const Launch *launch = machine->launch;
  const int64_t *grid = launch->grid;
  machine->program_began = ++machine->time;
  memset(machine->shared_memory, 0xff, launch->shared_bytes);
  memset(machine->shared.histories, 0, launch->shared_bytes * sizeof(History));
  for (int index = 0; index < launch->num_warps; index++) {
    Warp *warp = machine->warps + index;
    *warp = (Warp){.registers = warp->registers, .live = ALL_LANES};
    for (int lane = 0; lane < LANES; lane++) {
      warp->registers[THREAD][lane] = index * LANES + lane;
      warp->registers[LANE][lane] = lane;
      warp->registers[PROGRAM_X][lane] = program % grid[0];
      warp->registers[PROGRAM_Y][lane] = program / grid[0] % grid[1];
      warp->registers[PROGRAM_Z][lane] = program / grid[0] / grid[1];
    }
  }
  const Step *barrier;
  do {
    machine->last_barrier = ++machine->time;
    barrier = run_warp(machine, in_order(launch, 0, launch->num_warps));
    for (int turn = 1; turn < launch->num_warps; turn++) {
      const Step *own = run_warp(machine, in_order(launch, turn, launch->num_warps));
      if (own != barrier)
        FAIL(machine, own ? own : barrier, "divergent barrier: only some warps reach it");
    }
  } while (barrier);
}

static size_t history_bytes(const Buffer *buffer) {
  return (((buffer->end - buffer->begin) >> buffer->log_itemsize) + 1) * sizeof(History);
}

// Only the pages that are touched take memory, which a tensor with huge strides needs.
static void *zero_pages(size_t bytes) {
  void *pages = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) abort();
  return pages;
}

// Runs every program, or stops at the first fault and describes it in `launch`.
void run_launch(Launch *launch) {
  Machine *machine = calloc(1, sizeof(Machine));
  Register *registers = malloc(launch->num_warps * launch->num_registers * sizeof(Register));
  machine->launch = launch;
  machine->shared = (Buffer){.end = launch->shared_bytes};
  machine->shared.histories = malloc(history_bytes(&machine->shared));
  machine->shared_memory = malloc(launch->shared_bytes + 1);
  for (int index = 0; index < launch->num_warps; index++) {
    machine->warps[index].registers = registers + index * launch->num_registers;
    for (int at = 0; at < launch->num_registers; at++)
      for (int lane = 0; lane < LANES; lane++)
        machine->warps[index].registers[at][lane] = launch->initial[at];
  }
  for (Buffer *each = launch->buffers; each < launch->buffers + launch->num_buffers; each++)
    each->histories = zero_pages(history_bytes(each));
  int64_t programs = launch->grid[0] * launch->grid[1] * launch->grid[2];
  if (!setjmp(machine->on_fault))
    for (int64_t turn = 0; turn < programs; turn++) run_program(machine, in_order(launch, turn, programs));
  for (Buffer *each = launch->buffers; each < launch->buffers + launch->num_buffers; each++)
    munmap(each->histories, history_bytes(each));
  free(machine->shared.histories);
  free(machine->shared_memory);
  free(registers);
  free(machine);
}
