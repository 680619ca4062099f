/* Decides which request runs next: how many of its calls, on how many cores, and in which versions.
 *
 * It is pure: it has no clock, thread or memory of its own. Its caller reports events, and performs
 * the blocks. Times are in seconds. server/engine/policy.py mirrors `struct rules` and `struct profile`.
 */
#ifndef TRIMFLEET_POLICY_H
#define TRIMFLEET_POLICY_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

struct rules {
    int block_calls;     /* A block's length, or 0 to adapt it to the load. */
    bool ends_early;     /* A block ends at its next call once its cores are better used otherwise. */
    bool lends_cores;    /* Cores that no request needs go to those that run. */
    bool late_go_last;   /* A request that cannot be in time makes way for those that can. */
    bool picks_versions; /* Otherwise every call runs the plan's own kernel. */
};

/* What a model's calls take on an idle machine, at one size. */
struct profile {
    int calls, cores;
    const double *elapsed; /* [cores][calls + 1]: the time of all calls before this one. */
    int levels;            /* Of interference, from none upwards. 0 if there are no versions. */
    const double *slowdowns; /* [levels]: the slowdown from which each level holds. */
    const uint8_t *versions; /* [levels][cores][calls]: the fastest. */
};

/* A run of a request's calls, up to the one before `end`. */
struct call_block {
    int end, cores, level;
    int needed, useful; /* The cores that meet its share, and those beyond which it gains nothing. */
    atomic_bool should_end;
};

struct request {
    const struct profile *profile;
    double scale; /* Its times, relative to the profile's. */
    double deadline, target;
    int exact_cores; /* If not 0, it runs on this many and on no fewer. */
    bool measures;   /* It is run to make a profile, so its own says nothing. */
    const void *device; /* If not NULL, only one request that names it runs at a time. */

    /* The rest is the policy's own, and begins as zeros. */
    int next_call;
    int average; /* The fewest cores on which the whole request meets its target. */
    double latest_start; /* On so many. */
    bool late;
    struct call_block block;
    struct request *next;
};

struct policy {
    struct rules rules;
    int cores, free_cores;
    struct request *waiting, *running; /* Those that wait are in order of urgency. */
    int waiting_count, late_and_begun;
    int averages;              /* The sum over the requests that have begun. */
    double observed, profiled; /* The times of recent blocks. */
};

#endif
