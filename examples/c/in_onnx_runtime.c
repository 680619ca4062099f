/* Runs tuned models through ONNX Runtime's C API alone, each from eight threads at once.
 * A model has one input and one output, of float32. Their files hold raw values in row-major order,
 * as numpy's `tofile` writes them. One axis of the input may have a range.
 *
 *     cc in_onnx_runtime.c -I "$ORT/include" -L "$ORT/lib" -lonnxruntime -pthread -o run
 *     LD_LIBRARY_PATH="$ORT/lib" ./run tuned input.bin output.bin [FOLDER INPUT OUTPUT]...
 */
#include <onnxruntime_c_api.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { THREADS = 8, ROUNDS = 10, MOST_AXES = 16, LONGEST_PATH = 4096 };

struct model {
    OrtSession *session;
    char *input_name, *output_name;
    OrtValue *input;
};

static const OrtApi *ort;
static OrtAllocator *allocator;
static struct model *models;
static int model_count;

static void fail(const char *why, const char *what) {
    fprintf(stderr, "error: %s%s\n", why, what);
    _Exit(1); /* Other threads may be running, so nothing is torn down. */
}

static void check(OrtStatus *status) {
    if (status) fail(ort->GetErrorMessage(status), "");
}

static OrtSession *open_session(const OrtEnv *env, const char *folder) {
    char library[LONGEST_PATH], graph[LONGEST_PATH];
    snprintf(library, sizeof library, "%s/model.so", folder);
    snprintf(graph, sizeof graph, "%s/model.onnx", folder);
    OrtSessionOptions *options;
    OrtSession *session;
    check(ort->CreateSessionOptions(&options));
    check(ort->RegisterCustomOpsLibrary_V2(options, library)); /* The one added line. */
    check(ort->CreateSession(env, graph, options, &session));
    ort->ReleaseSessionOptions(options);
    return session;
}

static float *values_of(OrtValue *tensor, size_t *count) {
    OrtTensorTypeAndShapeInfo *info;
    ONNXTensorElementDataType type;
    void *values;
    check(ort->GetTensorTypeAndShape(tensor, &info));
    check(ort->GetTensorShapeElementCount(info, count));
    check(ort->GetTensorElementType(info, &type));
    ort->ReleaseTensorTypeAndShapeInfo(info);
    if (type != ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT) fail("this example takes only float32", "");
    check(ort->GetTensorMutableData(tensor, &values));
    return values;
}

/* ONNX Runtime gives an axis with a range the size -1. The file's length decides it. */
static void fit_to_file(int64_t *shape, size_t rank, FILE *file) {
    int64_t *varying = NULL, others = sizeof(float);
    for (size_t axis = 0; axis < rank; axis++) {
        if (shape[axis] < 0 && varying) fail("this example takes a range on only one axis", "");
        if (shape[axis] < 0) varying = &shape[axis];
        else others *= shape[axis];
    }
    if (!varying || !others || fseek(file, 0, SEEK_END)) return;
    *varying = ftell(file) / others;
    rewind(file);
}

static OrtValue *read_input(const OrtSession *session, const char *path) {
    OrtTypeInfo *type;
    const OrtTensorTypeAndShapeInfo *info;
    OrtValue *tensor;
    int64_t shape[MOST_AXES];
    size_t rank, count;
    check(ort->SessionGetInputTypeInfo(session, 0, &type));
    check(ort->CastTypeInfoToTensorInfo(type, &info));
    check(ort->GetDimensionsCount(info, &rank));
    if (rank > MOST_AXES) fail("the input has too many axes", "");
    check(ort->GetDimensions(info, shape, rank));
    ort->ReleaseTypeInfo(type);
    FILE *file = fopen(path, "rb");
    if (!file) fail("cannot open ", path);
    fit_to_file(shape, rank, file);
    check(ort->CreateTensorAsOrtValue(allocator, shape, rank, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT,
                                      &tensor));
    float *values = values_of(tensor, &count);
    if (fread(values, sizeof *values, count, file) != count || fgetc(file) != EOF)
        fail("cannot read an input of the model's size from ", path);
    fclose(file);
    return tensor;
}

static OrtValue *run(const struct model *model) {
    const char *input_name = model->input_name, *output_name = model->output_name;
    const OrtValue *input = model->input;
    OrtValue *output = NULL;
    check(ort->Run(model->session, NULL, &input_name, &input, 1, &output_name, 1, &output));
    return output;
}

/* Threads share a session without a lock. Each run must give the answer that is in `first`. */
static void *run_all(void *first) {
    for (int turn = 0; turn < ROUNDS * model_count; turn++) {
        size_t count;
        OrtValue *output = run(&models[turn % model_count]);
        float *expected = values_of(((OrtValue **)first)[turn % model_count], &count);
        if (memcmp(values_of(output, &count), expected, count * sizeof *expected))
            fail("two runs of one input differ", "");
        ort->ReleaseValue(output);
    }
    return NULL;
}

static void write_output(OrtValue *tensor, const char *path) {
    size_t count;
    float *values = values_of(tensor, &count);
    FILE *file = fopen(path, "wb");
    if (!file || fwrite(values, sizeof *values, count, file) != count || fclose(file))
        fail("cannot write ", path);
}

int main(int count, char **args) {
    if (count < 4 || count % 3 != 1) fail("give a folder, an input and an output per model", "");
    ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
    if (!ort) fail("the library of ONNX Runtime is older than its header", "");
    OrtEnv *env;
    check(ort->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "example", &env));
    check(ort->GetAllocatorWithDefaultOptions(&allocator));

    model_count = count / 3;
    struct model opened[model_count];
    OrtValue *outputs[model_count];
    models = opened;
    for (int m = 0; m < model_count; m++) {
        OrtSession *session = models[m].session = open_session(env, args[3 * m + 1]);
        check(ort->SessionGetInputName(session, 0, allocator, &models[m].input_name));
        check(ort->SessionGetOutputName(session, 0, allocator, &models[m].output_name));
        models[m].input = read_input(session, args[3 * m + 2]);
        outputs[m] = run(&models[m]);
    }

    pthread_t threads[THREADS];
    for (int t = 0; t < THREADS; t++)
        if (pthread_create(&threads[t], NULL, run_all, outputs)) fail("cannot start a thread", "");
    for (int t = 0; t < THREADS; t++) pthread_join(threads[t], NULL);

    for (int m = 0; m < model_count; m++) {
        write_output(outputs[m], args[3 * m + 3]);
        ort->ReleaseValue(outputs[m]);
        ort->ReleaseValue(models[m].input);
        check(ort->AllocatorFree(allocator, models[m].input_name));
        check(ort->AllocatorFree(allocator, models[m].output_name));
        ort->ReleaseSession(models[m].session);
    }
    ort->ReleaseEnv(env);
    printf("%d runs from %d threads agree\n", THREADS * ROUNDS * model_count, THREADS);
    return 0;
}
