// Runs a shell script in a fresh fork of a snapshot: fork_run TAG SCRIPT

#define _DEFAULT_SOURCE
#include <err.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

static char sandbox[PATH_MAX];

static void remove_sandbox(void) {
    if (rmdir(sandbox) != 0) warn("%s", sandbox);
}

static FILE *open_file(const char *name, const char *mode) {
    char path[PATH_MAX + NAME_MAX];
    snprintf(path, sizeof path, "%s/%s", sandbox, name);
    FILE *file = fopen(path, mode);
    if (!file) err(125, "%s", path);
    return file;
}

static void print_file(const char *name, FILE *to) {
    FILE *from = open_file(name, "r");
    for (int byte; (byte = getc(from)) != EOF;) putc(byte, to);
    if (ferror(from)) err(125, "%s", name);
    fclose(from);
}

int main(int argc, char **argv) {
    if (argc != 3) errx(2, "usage: fork_run TAG SCRIPT");
    const char *root = getenv("FORKD_ROOT");
    snprintf(sandbox, sizeof sandbox, "%s/%s/children/c-%d", root ? root : "/forkd", argv[1], getpid());
    if (mkdir(sandbox, 0777) != 0) err(125, "%s", sandbox);
    atexit(remove_sandbox);

    // The script starts when the file is closed.
    FILE *exec = open_file("exec", "w");
    if (fputs(argv[2], exec) == EOF || fclose(exec) != 0) err(125, "exec");
    print_file("stdout", stdout);
    print_file("stderr", stderr);

    int status;
    if (fscanf(open_file("exit", "r"), "%d", &status) != 1) errx(125, "the job has no status");
    return status;
}
