"""The least that a trial on Docker takes: start, two uploads, two commands, remove. Arguments: TASK IMAGE TRIALS."""

import io
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor

import docker


def archive(task, name):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as packed:
        packed.add(f"{task}/{name}", name)
    return buffer.getvalue()


def trial(client, task, image):
    container = client.containers.run(image, ["sleep", "600"], detach=True, working_dir="/app")
    try:
        container.put_archive("/", archive(task, "solution"))
        container.exec_run("bash /solution/solve.sh")
        container.put_archive("/", archive(task, "tests"))
        test = "mkdir -p /logs/verifier; bash /tests/test.sh; cat /logs/verifier/reward.txt"
        return container.exec_run(["bash", "-c", test]).output == b"1\n"
    finally:
        container.remove(force=True)


if __name__ == "__main__":
    engine, (folder, name, count) = docker.from_env(), sys.argv[1:]
    sys.exit(not all(ThreadPoolExecutor(8).map(lambda _: trial(engine, folder, name), range(int(count)))))
