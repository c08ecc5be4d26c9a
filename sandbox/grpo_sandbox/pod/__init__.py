"""What runs inside a session's pod. It needs only the standard library, and nothing of the pod's image.

    init container: kit --copies this package, Python and its C libraries--> a read-only volume
    the image's container: server, as process 1 --connects to--> router
                             `--> bash or sh, and the image's Python

The container is the session's wall. Commands can neither signal process 1 nor read its memory, and all of
them end when it does, which is when its connection closes.
"""
