/* Plays requests through the server's own policy, on simulated cores and a simulated clock.
 *
 * A call takes exactly its profile's time. Ending a block takes `deciding_s`, during which no other
 * block can end, as under the dispatcher's lock. Nothing else costs anything.
 */
#include <math.h>
#include <stdlib.h>

#include "policy.c"

struct simulated {
    struct request request;
    int call;      /* The one that is under way. */
    double began;  /* Its block. */
    double ends;   /* That call, or the decision after it. */
    bool deciding;
};

static void begin_call(struct simulated *each, double now) {
    each->ends = now + time_of(&each->request, each->call, each->call + 1, each->request.block.cores);
}

static struct simulated *first_to_end(const struct policy *policy) {
    struct simulated *first = NULL;
    for (struct request *each = policy->running; each; each = each->next)
        if (!first || ((struct simulated *)each)->ends < first->ends) first = (struct simulated *)each;
    return first;
}

/* Writes each request's latency, and returns the number of blocks, or -1 for lack of memory. */
long simulate(const struct rules *rules, int cores, double deciding_s, int count,
              const struct profile *const *profiles, const double *arrivals, const double *targets,
              double *latencies) {
    struct simulated *all = calloc(count, sizeof *all);
    if (!all) return -1;
    struct policy policy = new_policy(*rules, cores);
    double locked_until = 0;
    long blocks = 0;
    for (int arrived = 0; arrived < count || policy.running;) {
        struct simulated *first = first_to_end(&policy);
        double now = first ? first->ends : INFINITY;
        if (arrived < count && arrivals[arrived] < now) {
            now = arrivals[arrived];
            struct request *request = &all[arrived].request;
            *request = (struct request){.profile = profiles[arrived], .scale = 1,
                                        .deadline = now + targets[arrived], .target = targets[arrived]};
            policy_arrive(&policy, request);
            arrived++;
        } else if (!first->deciding) {
            struct call_block *block = &first->request.block;
            first->deciding = ++first->call == block->end || block->should_end;
            if (!first->deciding) {
                begin_call(first, now);
                continue;
            }
            locked_until = (now > locked_until ? now : locked_until) + deciding_s;
            first->began += locked_until - now; /* The wait is no part of the block's own time. */
            first->ends = locked_until;
            continue;
        } else {
            blocks++;
            if (policy_block_ended(&policy, &first->request, first->call, now - first->began))
                latencies[first - all] = now - arrivals[first - all];
        }
        for (struct simulated *each; (each = (struct simulated *)policy_next(&policy, now));) {
            each->deciding = false;
            begin_call(each, each->began = now);
        }
        policy_review(&policy, now);
    }
    free(all);
    return blocks;
}
