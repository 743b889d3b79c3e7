"""Compiles the proxy's wire.proto. Run it as a module after changing that file."""

from pathlib import Path

from grpc_tools import protoc

FOLDER = Path(__file__).resolve().parents[2] / "src" / "liftmq" / "proxy" / "codec"


def compile_into(folder):
    outputs = [f"--descriptor_set_out={folder / 'wire.desc'}", f"--pyi_out={folder}"]
    if protoc.main(["protoc", f"-I{FOLDER}", *outputs, "wire.proto"]):
        raise RuntimeError("protoc failed")
    (folder / "wire_pb2.pyi").replace(folder / "wire.pyi")


if __name__ == "__main__":
    compile_into(FOLDER)
