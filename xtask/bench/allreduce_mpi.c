// Open MPI's side of the benchmarks of all-reduce. It is timed and checked as ours/src/collectives.rs is.
//
// Usage: mpirun ... allreduce_mpi BYTES MILLIS

#include <math.h>
#include <mpi.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { ROUNDS = 5, PERIOD = 251, DESCRIPTORS = 256 };

static int rank, ranks, count;
static float *buffer;

static void require(int condition, const char *problem) {
    if (!condition) {
        fprintf(stderr, "%s\n", problem);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

static void all_reduce(void) {
    MPI_Allreduce(MPI_IN_PLACE, buffer, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

static void check(void) {
    for (int i = 0; i < count; i++) buffer[i] = (float)(i % PERIOD + rank);
    all_reduce();
    for (int i = 0; i < count; i++) {
        int sum = ranks * (i % PERIOD) + ranks * (ranks - 1) / 2;
        require(buffer[i] == (float)sum, "the sums are wrong");
        buffer[i] = 0;
    }
}

// gradwire asks for reno on loopback, and Open MPI has no such setting. Only TCP sockets accept this.
static void use_reno(void) {
    for (int descriptor = 0; descriptor < DESCRIPTORS; descriptor++)
        setsockopt(descriptor, IPPROTO_TCP, TCP_CONGESTION, "reno", strlen("reno"));
}

// The seconds for each of so many calls back to back, on the slowest rank.
static double time_round(long calls) {
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    for (long call = 0; call < calls; call++) all_reduce();
    double elapsed = MPI_Wtime() - start;
    MPI_Allreduce(MPI_IN_PLACE, &elapsed, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return elapsed / (double)calls;
}

static int ascending(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    require(argc == 3, "usage: allreduce_mpi BYTES MILLIS");
    count = atoi(argv[1]) / (int)sizeof(float);
    double seconds = atof(argv[2]) / 1e3 / ROUNDS, mean, means[ROUNDS];
    buffer = malloc((size_t)count * sizeof(float));
    require(buffer != NULL, "out of memory");

    // Open MPI connects when it first needs to.
    check();
    use_reno();
    long calls = 1;
    while ((mean = time_round(calls)) * (double)calls < seconds) calls *= 2;
    for (int i = 0; i < ROUNDS; i++) means[i] = time_round((long)ceil(seconds / mean));
    check();

    qsort(means, ROUNDS, sizeof *means, ascending);
    if (rank == 0) printf("{\"value\": %f}\n", means[ROUNDS / 2] * 1e6);
    free(buffer);
    return MPI_Finalize();
}
