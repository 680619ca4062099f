/* The policy of policy.h. After any event, its caller starts every `policy_next`, and then calls
 * `policy_review`. */
#include "policy.h"

#include <math.h>
#include <stddef.h>

/* A late request is served as if it were due later, so it cannot starve. That is by more than a full
 * queue takes, or one overloaded model would make all the others late. */
static const double POSTPONED_TARGETS = 12, LEAST_POSTPONEMENT_S = 1;
/* A request that has begun holds an arena, so only this many for each core are postponed. */
static const int POSTPONED_A_CORE = 2;
/* The estimate of interference remembers about this much work. */
static const double MEMORY_S = 0.1;
/* More cores are useful if they leave at most this share of the time. */
static const double CLEARLY_FASTER = 0.95;
/* A block that took longer than this many times its profile was not slowed, but stopped. */
static const double MOST_SLOWDOWN = 4.0;

static struct policy new_policy(struct rules rules, int cores) {
    return (struct policy){rules, cores, cores, .observed = MEMORY_S, .profiled = MEMORY_S};
}

/* How much longer than in their profiles calls have lately taken. */
static double policy_slowdown(const struct policy *policy) {
    return policy->observed / policy->profiled;
}

/* The profiled time of the calls from `first` to the one before `end`. */
static double time_of(const struct request *request, int first, int end, int cores) {
    const struct profile *profile = request->profile;
    if (cores > profile->cores) cores = profile->cores;
    const double *elapsed = profile->elapsed + (cores - 1) * (profile->calls + 1);
    return request->scale * (elapsed[end] - elapsed[first]);
}

static int useful_cores(const struct request *request, int first, int end) {
    int most = request->profile->cores, cores = 1;
    double least = time_of(request, first, end, most);
    while (cores < most && CLEARLY_FASTER * time_of(request, first, end, cores) > least) cores++;
    return cores;
}

/* The fewest cores on which these calls take at most `seconds`, or else all that are useful. */
static int fewest_cores(const struct request *request, int first, int end, double seconds) {
    if (time_of(request, first, end, 1) <= seconds) return 1;
    int useful = useful_cores(request, first, end), cores = 1;
    while (cores < useful && time_of(request, first, end, cores) > seconds) cores++;
    return cores;
}

/* The order of urgency. By deadlines alone, a heavy request would wait until it needed every core,
 * and any light one would then make it late. */
static double due(const struct request *request) {
    if (!request->late) return request->latest_start;
    double later = POSTPONED_TARGETS * request->target;
    return request->latest_start + (later > LEAST_POSTPONEMENT_S ? later : LEAST_POSTPONEMENT_S);
}

static void enqueue(struct policy *policy, struct request *request) {
    struct request **place = &policy->waiting;
    while (*place && due(*place) <= due(request)) place = &(*place)->next;
    request->next = *place;
    *place = request;
    policy->waiting_count++;
}

static void unlink_from(struct request **list, struct request *request) {
    while (*list != request) list = &(*list)->next;
    *list = request->next;
}

static void policy_arrive(struct policy *policy, struct request *request) {
    int calls = request->profile->calls;
    request->average = request->exact_cores ? request->exact_cores
                                            : fewest_cores(request, 0, calls, request->target);
    request->latest_start = request->deadline - time_of(request, 0, calls, request->average);
    enqueue(policy, request);
}

/* Takes a waiting request out of the queue. */
static void policy_withdraw(struct policy *policy, struct request *request) {
    unlink_from(&policy->waiting, request);
    policy->waiting_count--;
}

/* The time that it has left, in the profile's seconds. */
static double slack_of(const struct policy *policy, const struct request *request, double now) {
    return (request->deadline - now) / policy_slowdown(policy);
}

static bool should_postpone(const struct policy *policy, const struct request *request, double now) {
    if (!policy->rules.late_go_last || request->late || request->measures) return false;
    if (request->next_call && policy->late_and_begun >= POSTPONED_A_CORE * policy->cores) return false;
    double least = time_of(request, request->next_call, request->profile->calls, policy->cores);
    return least > slack_of(policy, request, now);
}

static bool device_is_busy(const struct policy *policy, const void *device) {
    for (const struct request *each = policy->running; each && device; each = each->next)
        if (each->device == device) return true;
    return false;
}

/* The first that waits only for cores, once those that cannot be in time have been moved back. */
static struct request *most_urgent(struct policy *policy, double now) {
    struct request *request = policy->waiting;
    while (request) {
        if (device_is_busy(policy, request->device)) {
            request = request->next;
        } else if (should_postpone(policy, request, now)) {
            policy_withdraw(policy, request);
            request->late = true;
            if (request->next_call) policy->late_and_begun++;
            enqueue(policy, request);
            request = policy->waiting;
        } else {
            break;
        }
    }
    return request;
}

/* A call that needs more cores than this starts a new block: the request's average, and its part of
 * the cores that are left once each request has its own. */
static int threshold_for(const struct policy *policy, const struct request *request) {
    int averages = policy->averages;
    for (const struct request *each = policy->waiting; each && averages < policy->cores;
         each = each->next)
        if (!each->next_call) averages += each->average;
    int idle = averages < policy->cores ? policy->cores - averages : 0;
    return request->average + idle * request->average / averages;
}

/* `pace` is the time that a call may take, for each second that it would take on one core. */
static int end_of_block(const struct policy *policy, const struct request *request, double pace) {
    int calls = request->profile->calls, end = request->next_call + policy->rules.block_calls;
    if (policy->rules.block_calls) return end < calls ? end : calls;
    if (pace >= 1) return calls;
    int threshold = threshold_for(policy, request);
    for (end++; end < calls; end++) {
        double share = pace * time_of(request, end, end + 1, 1);
        if (fewest_cores(request, end, end + 1, share) > threshold) break;
    }
    return end;
}

static int level_of(const struct policy *policy, const struct request *request) {
    const struct profile *profile = request->profile;
    int level = 0;
    while (level + 1 < profile->levels && policy_slowdown(policy) >= profile->slowdowns[level + 1])
        level++;
    return level;
}

/* The deadline is divided among the calls that are left, by their cost. */
static void plan_block(const struct policy *policy, struct request *request, double now) {
    struct call_block *block = &request->block;
    int first = request->next_call, calls = request->profile->calls;
    block->level = request->measures ? 0 : level_of(policy, request);
    block->should_end = false;
    if (request->exact_cores) {
        block->end = calls;
        block->needed = block->useful = request->exact_cores;
        return;
    }
    double cost = time_of(request, first, calls, 1), slack = slack_of(policy, request, now);
    double pace = request->late || slack >= cost ? 1 : slack > 0 ? slack / cost : 0;
    block->end = end_of_block(policy, request, pace);
    double share = pace * time_of(request, first, block->end, 1);
    block->needed = fewest_cores(request, first, block->end, share);
    block->useful = useful_cores(request, first, block->end);
}

static int lack_of(const struct request *request) {
    const struct call_block *block = &request->block;
    return block->needed > block->cores ? block->needed - block->cores : 0;
}

/* The cores that running blocks still need, of those that are due before `moment`. */
static int owed_before(const struct policy *policy, double moment) {
    int owed = 0;
    for (const struct request *each = policy->running; each; each = each->next)
        if (policy->rules.ends_early && due(each) < moment) owed += lack_of(each);
    return owed;
}

/* Starts the next block, and returns its request. NULL if none can start now. */
static struct request *policy_next(struct policy *policy, double now) {
    struct request *request = most_urgent(policy, now);
    if (!request || !policy->free_cores) return NULL;
    int available = policy->free_cores - owed_before(policy, due(request));
    if (available < 1 || available < request->exact_cores) return NULL;
    plan_block(policy, request, now);
    struct call_block *block = &request->block;
    int spare = policy->rules.lends_cores ? policy->free_cores - owed_before(policy, INFINITY) : 0;
    int cores = spare / policy->waiting_count;
    if (cores > block->useful) cores = block->useful;
    if (cores < block->needed) cores = block->needed;
    block->cores = cores < available ? cores : available;
    policy->free_cores -= block->cores;
    policy_withdraw(policy, request);
    if (!request->next_call) policy->averages += request->average;
    if (!request->next_call && request->late) policy->late_and_begun++;
    request->next = policy->running;
    return policy->running = request;
}

/* Says which of the running blocks should end at their next call. */
static void policy_review(struct policy *policy, double now) {
    if (!policy->rules.ends_early) return;
    const struct request *waiting = most_urgent(policy, now), *wanting = waiting;
    int owed = owed_before(policy, INFINITY);
    for (struct request *each = policy->running; each && owed > policy->free_cores; each = each->next)
        if (lack_of(each) && (!wanting || due(each) < due(wanting))) wanting = each;
    bool can_lend = policy->rules.lends_cores && !waiting && policy->free_cores > owed;
    for (struct request *each = policy->running; each; each = each->next) {
        struct call_block *block = &each->block;
        bool makes_way = wanting && (block->cores > block->needed || due(wanting) < due(each));
        bool can_grow = lack_of(each) ? policy->free_cores > 0
                                      : can_lend && block->cores < block->useful;
        atomic_store_explicit(&block->should_end, makes_way || can_grow, memory_order_relaxed);
    }
}

/* The version of a call within the request's block. 0 is the plan's own kernel. */
static int policy_version(const struct policy *policy, const struct request *request, int call) {
    const struct profile *profile = request->profile;
    if (!profile->levels || !policy->rules.picks_versions) return 0;
    int cores = request->block.cores < profile->cores ? request->block.cores : profile->cores;
    int row = request->block.level * profile->cores + cores - 1;
    return profile->versions[row * profile->calls + call];
}

static void observe(struct policy *policy, double observed, double profiled) {
    if (observed > MOST_SLOWDOWN * profiled) observed = MOST_SLOWDOWN * profiled;
    double kept = MEMORY_S / (MEMORY_S + profiled);
    policy->observed = kept * (policy->observed + observed);
    policy->profiled = kept * (policy->profiled + profiled);
}

/* A block took `seconds` to get to the call `reached`, having made at least one. Returns whether
 * that was the end of the request. */
static bool policy_block_ended(struct policy *policy, struct request *request, int reached,
                               double seconds) {
    unlink_from(&policy->running, request);
    policy->free_cores += request->block.cores;
    if (!request->exact_cores)
        observe(policy, seconds, time_of(request, request->next_call, reached, request->block.cores));
    request->next_call = reached;
    if (reached < request->profile->calls) return enqueue(policy, request), false;
    policy->averages -= request->average;
    if (request->late) policy->late_and_begun--;
    return true;
}
