"""The cases of `spec_cases` that are about object storage."""

S3 = {"url": "s3://bucket/runs", "secretName": "s3"}
RESUME = {"folder": "gs://bucket/runs/old-1234"}

CASES = [
    ({"storage": S3, "workers": {"nodes": 2}}, None, None),
    ({"storage": S3 | {"whenDeleted": "Delete", "modelCacheClaim": "cache"}}, None, None),
    ({"storage": {"url": "gs://my.bucket/", "serviceAccountName": "trainer"}}, None, None),
    ({"storage": S3 | {"size": "1Gi"}}, "spec.storage.url", "needs no claim"),
    ({"storage": S3 | {"existingClaim": "mine"}}, "spec.storage.url", "needs no claim"),
    ({"storage": {"url": S3["url"]}}, "spec.storage.url", "its credentials"),
    ({"storage": {"secretName": "s3"}}, "spec.storage.url", "needs both a url"),
    *(
        ({"storage": S3 | {"url": url}}, "spec.storage.url", "")
        for url in ("https://bucket/runs", "s3://me:key@bucket", "s3://bucket/a/../b", "s3://bucket/a?b=c")
    ),
    ({"storage": S3, "resumeFrom": RESUME}, None, None),
    ({"storage": S3, "resumeFrom": {"claimName": "old", "folder": "old-1234"}}, None, None),
    ({"resumeFrom": RESUME}, "spec.resumeFrom", "set storage.url"),
    ({"storage": S3, "resumeFrom": RESUME | {"claimName": "old"}}, "spec.resumeFrom", "remove claimName"),
]
