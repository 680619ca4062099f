/* Runs a tuned model with one input and one output, from standard input to standard output.
 * Both hold raw values in row-major order, as numpy's `tofile` writes them.
 *
 *     cc run_tuned.c -I tuned "$PWD/tuned/model.so" -o run_tuned
 *     ./run_tuned tuned < input.bin > output.bin
 *     ./run_tuned tuned 2 3 96 128 < input.bin > output.bin    # With ranges, give the shape.
 */
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

static int failed(const char *why) {
    fprintf(stderr, "error: %s\n", why);
    return 1;
}

static int run(trimfleet_model *model, int rank, char **sizes) {
    if (trimfleet_input_count(model) != 1 || trimfleet_output_count(model) != 1)
        return failed("this example takes a model with one input and one output");
    trimfleet_tensor x = *trimfleet_input(model, 0), y = *trimfleet_output(model, 0);
    int64_t x_shape[rank + 1], y_shape[y.rank + 1];
    if (rank) {
        for (int axis = 0; axis < rank; axis++) x_shape[axis] = atoll(sizes[axis]);
        x.rank = rank;
        x.shape = x_shape;
    }
    if (trimfleet_output_for(model, &x, 1, 0, y_shape, &y)) return failed(trimfleet_last_error());
    x.bytes = trimfleet_bytes(&x);
    x.data = malloc(x.bytes);
    y.data = malloc(y.bytes);
    if (x.data) x.bytes = fread(x.data, 1, x.bytes, stdin); /* The run says if that is too few. */
    int status = trimfleet_run(model, &x, 1, &y, 1) ? failed(trimfleet_last_error()) : 0;
    if (!status) fwrite(y.data, 1, y.bytes, stdout);
    free(x.data);
    free(y.data);
    return status;
}

int main(int count, char **args) {
    if (count < 2) return failed("give the folder of a tuned model");
    trimfleet_model *model = trimfleet_open(args[1], 0, 0);
    int status = model ? run(model, count - 2, args + 2) : failed(trimfleet_last_error());
    trimfleet_close(model);
    return status;
}
