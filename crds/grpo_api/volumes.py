"""What the operator and preflight both say of a volume that a run's pods cannot write."""

NOT_WRITABLE = "VolumeNotWritable"
HOW_TO_MAKE_WRITABLE = (
    "Many shared volumes ignore fsGroup. Give the volume's top folder to the pods' user (by default, chown "
    "65532:65532), or set runAsUser or supplementalGroups in spec.workers.podSecurityContext to its owner. "
    "The volume must not be read-only."
)
