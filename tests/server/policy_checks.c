/* Plays the server's policy as lists of events. The argument names the check to run. */
#include "policy.c"

#include <assert.h>
#include <stdio.h>
#include <string.h>

enum { CALLS = 6, MOST = 16 };
static const struct rules PUBLISHED = {0};
static const struct rules ALL = {0, true, true, true, true};

/* Each call takes a second on one core. `serial` has the part of it that more cores do not shorten. */
static struct profile profile_of(double (*elapsed)[CALLS + 1], int cores, const double *serial) {
    for (int count = 1; count <= cores; count++) {
        elapsed[count - 1][0] = 0;
        for (int call = 0; call < CALLS; call++)
            elapsed[count - 1][call + 1] =
                elapsed[count - 1][call] + serial[call] + (1 - serial[call]) / count;
    }
    return (struct profile){.calls = CALLS, .cores = cores, .elapsed = elapsed[0]};
}

static double even_times[MOST][CALLS + 1], uneven_times[MOST][CALLS + 1], dual_times[2][CALLS + 1];
static struct profile even, uneven, dual;

static struct request due_in(const struct profile *profile, double now, double target) {
    return (struct request){.profile = profile, .scale = 1, .deadline = now + target, .target = target};
}

/* As if the block had taken its profile's time. */
static bool end_at(struct policy *policy, struct request *request, int reached) {
    double seconds = time_of(request, request->next_call, reached, request->block.cores);
    return policy_block_ended(policy, request, reached, seconds);
}

static void a_block_gets_the_fewest_cores_that_meet_its_share(void) {
    const double targets[] = {7, 3.1, 2.9, 0.8, 0.01};
    const int cores[] = {1, 2, 3, 8, 16};
    for (int i = 0; i < 5; i++) {
        struct policy policy = new_policy(PUBLISHED, MOST);
        struct request request = due_in(&even, 0, targets[i]);
        policy_arrive(&policy, &request);
        assert(policy_next(&policy, 0) == &request && request.average == cores[i]);
        assert(request.block.cores == cores[i] && request.block.end == CALLS);
    }
}

/* The fourth call scales badly: it needs 7 cores for its share, and the whole model 3. */
static void blocks_are_long_when_cores_are_plenty_and_short_when_they_are_scarce(void) {
    for (int others = 0; others < 4; others++) {
        struct policy policy = new_policy(PUBLISHED, MOST);
        struct request running[3], request = due_in(&uneven, 0, 2.45);
        for (int i = 0; i < others; i++) {
            running[i] = due_in(&even, 0, 2.1);
            policy_arrive(&policy, &running[i]);
            assert(policy_next(&policy, 0)->block.cores == 3);
        }
        policy_arrive(&policy, &request);
        assert(policy_next(&policy, 0) == &request && request.average == 3);
        /* The threshold is 3 + idle * 3 / averages: 16, 8, 5 and 4. */
        assert(request.block.end == (others < 2 ? CALLS : 3));
    }
}

static void fixed_blocks_have_their_length_and_are_overtaken_only_between(void) {
    struct policy policy = new_policy((struct rules){.block_calls = 4}, 1);
    struct request heavy = due_in(&even, 0, 100), light = due_in(&even, 1, 20);
    policy_arrive(&policy, &heavy);
    assert(policy_next(&policy, 0)->block.end == 4);
    policy_arrive(&policy, &light);
    assert(!policy_next(&policy, 1));
    policy_review(&policy, 1);
    assert(!heavy.block.should_end && !end_at(&policy, &heavy, 4));
    assert(policy_next(&policy, 4) == &light && !end_at(&policy, &light, 4));
    assert(policy_next(&policy, 8) == &light && light.block.end == CALLS);
    assert(end_at(&policy, &light, CALLS) && policy_next(&policy, 10) == &heavy);
}

static void a_block_ends_early_only_for_a_more_urgent_request(void) {
    struct policy policy = new_policy(ALL, 1);
    struct request running = due_in(&even, 0, 50), later = due_in(&even, 1, 50);
    struct request urgent = due_in(&even, 1, 10);
    policy_arrive(&policy, &running);
    policy_next(&policy, 0);
    policy_arrive(&policy, &later);
    policy_review(&policy, 1);
    assert(!running.block.should_end);
    policy_arrive(&policy, &urgent);
    policy_review(&policy, 1);
    assert(running.block.should_end && !end_at(&policy, &running, 2));
    assert(policy_next(&policy, 2) == &urgent && end_at(&policy, &urgent, CALLS));
    assert(policy_next(&policy, 8) == &running && running.next_call == 2);
}

static void spare_cores_are_lent_and_taken_back(void) {
    struct policy policy = new_policy(ALL, 2);
    struct request first = due_in(&dual, 0, 50), second = due_in(&dual, 1, 50);
    policy_arrive(&policy, &first);
    assert(policy_next(&policy, 0)->block.cores == 2 && first.block.needed == 1);
    policy_arrive(&policy, &second);
    policy_review(&policy, 1);
    assert(first.block.should_end && !end_at(&policy, &first, 3));
    assert(policy_next(&policy, 1.5)->block.cores == 1 && policy_next(&policy, 1.5)->block.cores == 1);
    policy_review(&policy, 1.5);
    assert(!first.block.should_end && !second.block.should_end && end_at(&policy, &first, CALLS));
    policy_review(&policy, 4.5);
    assert(second.block.should_end && !end_at(&policy, &second, 4));
    assert(policy_next(&policy, 5.5)->block.cores == 2);
}

static void a_heavy_request_goes_before_a_light_one_that_is_due_a_little_sooner(void) {
    struct policy policy = new_policy(ALL, 1);
    struct request light = due_in(&even, 0, 10), heavy = due_in(&even, 0, 12);
    light.scale = 0.1;
    policy_arrive(&policy, &light);
    policy_arrive(&policy, &heavy);
    assert(policy_next(&policy, 0) == &heavy);
}

static void a_block_that_lacks_cores_gets_them_from_a_less_urgent_one(void) {
    struct policy policy = new_policy((struct rules){.ends_early = true}, 2);
    struct request relaxed = due_in(&dual, 0, 50), hurried = due_in(&dual, 0, 5);
    policy_arrive(&policy, &relaxed);
    policy_next(&policy, 0);
    policy_arrive(&policy, &hurried);
    assert(policy_next(&policy, 0)->block.cores == 1 && hurried.block.needed == 2);
    policy_review(&policy, 0);
    assert(relaxed.block.should_end && !hurried.block.should_end);
    assert(!end_at(&policy, &relaxed, 1) && !policy_next(&policy, 1));
    policy_review(&policy, 1);
    assert(hurried.block.should_end && !end_at(&policy, &hurried, 1));
    assert(policy_next(&policy, 1) == &hurried && hurried.block.cores == 2);
}

static void a_late_request_makes_way_but_not_for_ever(void) {
    struct policy policy = new_policy(ALL, 1);
    struct request late = due_in(&even, 0, 0.05), soon = due_in(&even, 0, 0.5);
    struct request distant = due_in(&even, 0, 2);
    late.scale = soon.scale = distant.scale = 0.01;
    policy_arrive(&policy, &late);
    policy_arrive(&policy, &soon);
    policy_arrive(&policy, &distant);
    assert(policy_next(&policy, 0) == &soon && end_at(&policy, &soon, CALLS));
    assert(policy_next(&policy, 0.06) == &late && late.late);
}

static void a_full_queue_of_late_requests_stays_behind_a_new_one(void) {
    struct policy policy = new_policy(ALL, 1);
    struct request oldest = due_in(&even, 0, 7), fresh = due_in(&even, 70, 7);
    policy_arrive(&policy, &oldest);
    policy_arrive(&policy, &fresh);
    assert(policy_next(&policy, 70) == &fresh);
}

static void only_a_few_late_requests_keep_their_arenas_waiting(void) {
    struct policy policy = new_policy(ALL, 1);
    struct request requests[4];
    for (int i = 0; i < 4; i++) {
        requests[i] = due_in(&even, 10 * i, 7);
        policy_arrive(&policy, &requests[i]);
        assert(policy_next(&policy, 10 * i) == &requests[i < 3 ? i : 2]);
        end_at(&policy, policy.running, policy.running->next_call + 1);
    }
    assert(policy.late_and_begun == 2);
}

static void requests_for_a_busy_device_hold_no_cores(void) {
    struct policy policy = new_policy(ALL, 2);
    struct request first = due_in(&even, 0, 20), second = first, other = due_in(&even, 0, 50);
    first.device = second.device = &policy;
    first.exact_cores = second.exact_cores = 1;
    policy_arrive(&policy, &first);
    policy_arrive(&policy, &second);
    policy_arrive(&policy, &other);
    assert(policy_next(&policy, 0) == &first && policy_next(&policy, 0) == &other);
    assert(end_at(&policy, &first, CALLS) && policy_next(&policy, 6) == &second);
}

static void a_model_of_one_block_waits_for_all_its_cores(void) {
    struct policy policy = new_policy(ALL, 2);
    struct request running = due_in(&even, 0, 50), whole = due_in(&dual, 0, 10);
    running.exact_cores = 1, whole.exact_cores = 2;
    policy_arrive(&policy, &running);
    assert(policy_next(&policy, 0)->block.cores == 1);
    policy_arrive(&policy, &whole);
    assert(!policy_next(&policy, 0) && !end_at(&policy, &running, 1));
    assert(policy_next(&policy, 1) == &whole && whole.block.cores == 2);
}

static void versions_follow_the_interference(void) {
    static const double slowdowns[] = {0, 1.3};
    static const uint8_t versions[2][2][CALLS] = {{{0}, {0, 1}}, {{2, 2}, {2, 1}}};
    struct profile profile = dual;
    profile.levels = 2, profile.slowdowns = slowdowns, profile.versions = versions[0][0];
    struct policy policy = new_policy(ALL, 2);
    const double observed[] = {1.6, 1.6, 1.0, 1.0};
    const int first_call[] = {0, 2, 2, 0};
    for (int i = 0; i < 4; i++) {
        struct request request = due_in(&profile, 0, 50);
        policy_arrive(&policy, &request);
        policy_next(&policy, 0);
        assert(policy_version(&policy, &request, 0) == first_call[i]);
        assert(policy_version(&policy, &request, 1) == 1);
        policy_block_ended(&policy, &request, CALLS, observed[i] * 3);
    }
}

static unsigned next_random(unsigned bound) {
    static uint64_t state = 1;
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (state >> 33) % bound;
}

/* With any rules, cores and order of events: no core is given twice, none idles while a request
 * that could use it waits, and every request ends. */
static void random_events_lose_no_core_and_no_request(void) {
    for (int round = 0; round < 400; round++) {
        enum { COUNT = 40 };
        int cores = 1 + next_random(MOST), arrived = 0, ended = 0;
        struct rules rules = {next_random(3), next_random(2), next_random(2), next_random(2), true};
        struct policy policy = new_policy(rules, cores);
        struct request requests[COUNT];
        for (double now = 0; ended < COUNT; now += next_random(30) / 100.0) {
            struct request *running = policy.running;
            while (running && running->next && next_random(2)) running = running->next;
            if (arrived < COUNT && (!running || next_random(3) == 0)) {
                requests[arrived] = due_in(next_random(2) ? &even : &uneven, now, next_random(90) / 9.0);
                if (next_random(9) == 0) requests[arrived].exact_cores = 1 + next_random(cores);
                policy_arrive(&policy, &requests[arrived++]);
            } else {
                int reached = running->block.should_end ? running->next_call + 1 : running->block.end;
                ended += policy_block_ended(&policy, running, reached, next_random(9));
            }
            while (policy_next(&policy, now)) {}
            policy_review(&policy, now);
            int given = 0;
            for (struct request *each = policy.running; each; each = each->next) {
                assert(each->block.cores >= 1 && each->next_call < each->block.end);
                given += each->block.cores;
            }
            assert(given + policy.free_cores == cores && policy.free_cores >= 0);
            int unclaimed = policy.free_cores - owed_before(&policy, INFINITY);
            assert(!policy.waiting || unclaimed < 1 || unclaimed < policy.waiting->exact_cores);
        }
        assert(!policy.waiting && !policy.running && !policy.averages && !policy.late_and_begun &&
               !policy.waiting_count);
    }
}

#define CHECK(function) \
    if (!strcmp(argv[1], #function)) return function(), puts("passed"), 0

int main(int count, char **argv) {
    assert(count == 2);
    even = profile_of(even_times, MOST, (double[CALLS]){0});
    uneven = profile_of(uneven_times, MOST, (double[CALLS]){0, 0, 0, 0.3, 0, 0});
    dual = profile_of(dual_times, 2, (double[CALLS]){0});
    CHECK(a_block_gets_the_fewest_cores_that_meet_its_share);
    CHECK(blocks_are_long_when_cores_are_plenty_and_short_when_they_are_scarce);
    CHECK(fixed_blocks_have_their_length_and_are_overtaken_only_between);
    CHECK(a_block_ends_early_only_for_a_more_urgent_request);
    CHECK(spare_cores_are_lent_and_taken_back);
    CHECK(a_heavy_request_goes_before_a_light_one_that_is_due_a_little_sooner);
    CHECK(a_block_that_lacks_cores_gets_them_from_a_less_urgent_one);
    CHECK(a_late_request_makes_way_but_not_for_ever);
    CHECK(a_full_queue_of_late_requests_stays_behind_a_new_one);
    CHECK(only_a_few_late_requests_keep_their_arenas_waiting);
    CHECK(requests_for_a_busy_device_hold_no_cores);
    CHECK(a_model_of_one_block_waits_for_all_its_cores);
    CHECK(versions_follow_the_interference);
    CHECK(random_events_lose_no_core_and_no_request);
    return 1;
}
