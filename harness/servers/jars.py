"""Released jars from Maven, and our own Java programs compiled against them, cached under build/."""

import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

CACHE = Path(__file__).resolve().parents[2] / "build" / "java"

ROCKETMQ_4 = "4.9.8"
ROCKETMQ_5 = "5.5.0"

# RocketMQ reaches into the JDK's buffers, which Java 17 closes by default.
JAVA_OPENS = [
    f"--add-opens=java.base/{package}=ALL-UNNAMED"
    for package in ("java.lang", "java.nio", "sun.nio.ch", "jdk.internal.misc", "jdk.internal.ref")
]

_RESOLVE = "org.apache.maven.plugins:maven-dependency-plugin:3.6.1:build-classpath"
_POM = """<project><modelVersion>4.0.0</modelVersion>
<groupId>liftmq</groupId><artifactId>classpath</artifactId><version>0</version>
<dependencies>{}</dependencies></project>"""
_DEPENDENCY = "<dependency><groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version></dependency>"


def classpath(*coordinates):
    """The classpath of `group:artifact:version` coordinates and all that they depend on."""
    cached = CACHE / f"{_digest(*coordinates)}.classpath"
    if cached.exists() and all(map(os.path.exists, cached.read_text().split(os.pathsep))):
        return cached.read_text()
    with _scratch() as scratch:
        dependencies = "".join(_DEPENDENCY.format(*coordinate.split(":")) for coordinate in coordinates)
        Path(scratch, "pom.xml").write_text(_POM.format(dependencies))
        run_tool(["mvn", "--batch-mode", "--quiet", _RESOLVE, "-Dmdep.outputFile=classpath"], cwd=scratch)
        Path(scratch, "classpath").replace(cached)
    return cached.read_text()


def compile_java(sources, libraries):
    """Compile the files `sources` against the classpath `libraries`; return a classpath with both."""
    sources = sorted(map(Path, sources))
    classes = CACHE / _digest(libraries, *(source.read_text(encoding="utf-8") for source in sources))
    if not classes.exists():
        with _scratch() as scratch:
            output = Path(scratch, "classes")
            options = ["-J-XX:TieredStopAtLevel=1", "-encoding", "UTF-8", "-proc:none", "-parameters"]
            run_tool(["javac", *options, "-cp", libraries, "-d", output, *sources])
            # Another process may have finished the same build meanwhile.
            if not classes.exists():
                output.rename(classes)
    return f"{classes}{os.pathsep}{libraries}"


def run_tool(command, cwd=None):
    """Run a build tool, and fail with its output if it does."""
    result = subprocess.run(command, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{result.stdout}")


def _digest(*parts):
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:16]


def _scratch():
    CACHE.mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryDirectory(dir=CACHE)
