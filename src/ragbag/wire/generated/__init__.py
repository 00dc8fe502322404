"""Stubs written by scripts/generate_stubs.py."""

from google.protobuf.descriptor_pool import DescriptorPool

# Not protobuf's default pool: tritonclient registers the same `inference.*` names there.
POOL = DescriptorPool()
