"""The classes of wire.proto, which wire.pyi describes.

They are built from the compiled descriptor because protoc's Python output works with only a narrow range of
protobuf releases, and an application that embeds liftmq has its own.
"""

from pathlib import Path

from google.protobuf import descriptor_pb2, descriptor_pool
from google.protobuf.internal import builder

_FILES = descriptor_pb2.FileDescriptorSet.FromString(Path(__file__).with_suffix(".desc").read_bytes())
DESCRIPTOR = descriptor_pool.DescriptorPool().AddSerializedFile(_FILES.file[0].SerializeToString())
builder.BuildTopDescriptorsAndMessages(DESCRIPTOR, __name__, globals())
