"""Uploads in parts."""

import base64
import hashlib
import os
import zlib

from harness import MIB, Case

BODIES = [os.urandom(5 * MIB + 1), os.urandom(7)]


class Multipart(Case):
    def begin(self, key="k", **options):
        return {
            "Key": key,
            "UploadId": self.b.create_multipart_upload(Key=key, **options)["UploadId"],
        }

    def upload(self, upload, bodies, algorithm="CRC32"):
        parts, field = [], f"Checksum{algorithm}"
        for number, body in enumerate(bodies, 1):
            part = self.b.upload_part(
                PartNumber=number, Body=body, ChecksumAlgorithm=algorithm, **upload
            )
            parts.append({"PartNumber": number, "ETag": part["ETag"], field: part[field]})
        return parts

    def complete(self, parts, **arguments):
        return self.b.complete_multipart_upload(MultipartUpload={"Parts": parts}, **arguments)

    def test_parts_become_one_object(self):
        upload = self.begin(Metadata={"m": "1"}, ChecksumAlgorithm="SHA256")
        self.upload(upload, [b"replaced"], "SHA256")
        parts = self.upload(upload, BODIES, "SHA256")
        page = self.b.list_parts(MaxParts=1, **upload)
        self.assertEqual((page["Parts"][0]["Size"], page["IsTruncated"]), (len(BODIES[0]), True))
        self.assertEqual(self.keys(), [])

        done = self.complete(parts, **upload)
        md5 = hashlib.md5(b"".join(hashlib.md5(body).digest() for body in BODIES))
        sha256 = hashlib.sha256(b"".join(hashlib.sha256(body).digest() for body in BODIES))
        self.assertEqual(done["ETag"], f'"{md5.hexdigest()}-2"')
        self.assertEqual(done["ChecksumSHA256"], base64.b64encode(sha256.digest()).decode() + "-2")
        self.assertEqual(self.complete(parts, **upload)["ETag"], done["ETag"])
        self.assertTrue(self.read("k") == b"".join(BODIES))
        last = self.b.get_object(Key="k", PartNumber=2)
        self.assertEqual(
            (last["Body"].read(), last["PartsCount"], last["Metadata"]), (BODIES[1], 2, {"m": "1"})
        )
        self.refused(416, "InvalidPartNumber", self.b.get_object, Key="k", PartNumber=3)
        found = self.b.get_object_attributes(
            Key="k", ObjectAttributes=["ObjectParts", "ObjectSize"]
        )
        self.assertEqual(
            [part["Size"] for part in found["ObjectParts"]["Parts"]], [len(it) for it in BODIES]
        )

    def test_a_checksum_of_the_whole(self):
        upload = self.begin(ChecksumAlgorithm="CRC32", ChecksumType="FULL_OBJECT")
        parts = self.upload(upload, BODIES)
        self.refused(
            400, "BadDigest", self.complete, parts=parts, ChecksumCRC32="AAAAAA==", **upload
        )
        whole = base64.b64encode(zlib.crc32(b"".join(BODIES)).to_bytes(4)).decode()
        self.assertEqual(
            self.complete(parts, ChecksumCRC32=whole, **upload)["ChecksumCRC32"], whole
        )

    def test_a_refused_completion_leaves_the_upload_and_the_old_object(self):
        self.b.put_object(Key="k", Body=b"old")
        upload = self.begin()
        parts = self.upload(upload, [b"1", b"2"])
        self.refused(400, "EntityTooSmall", self.complete, parts=parts, **upload)
        self.refused(400, "InvalidPartOrder", self.complete, parts=parts[::-1], **upload)
        self.refused(
            400, "InvalidPart", self.complete, parts=[{**parts[0], "PartNumber": 2}], **upload
        )
        self.refused(400, "MalformedXML", self.complete, parts=[], **upload)
        self.refused(
            412, "PreconditionFailed", self.complete, parts=parts[1:], IfNoneMatch="*", **upload
        )
        self.assertEqual(self.read("k"), b"old")
        self.complete(parts[1:], **upload)
        self.assertEqual(self.read("k"), b"2")

    def test_parts_that_are_copied(self):
        other, body, upload = self.new_bucket(), b"".join(BODIES), self.begin()
        parts = []
        for number, (bucket, first, last) in enumerate(
            [(self.b, 3, 5 * MIB + 2), (other, 0, 2)], 1
        ):
            bucket.put_object(Key="source", Body=body)
            source = {
                "CopySource": f"{bucket.bucket}/source",
                "CopySourceRange": f"bytes={first}-{last}",
            }
            etag = self.b.upload_part_copy(PartNumber=number, **source, **upload)["CopyPartResult"][
                "ETag"
            ]
            self.assertEqual(etag.strip('"'), hashlib.md5(body[first : last + 1]).hexdigest())
            parts.append({"PartNumber": number, "ETag": etag})
        self.b.delete_object(Key="source")
        self.complete(parts, **upload)
        self.assertTrue(self.read("k") == body[3 : 5 * MIB + 3] + body[:3])

    def test_listing_and_aborting(self):
        uploads = [self.begin(key) for key in ("a", "a", "b/c")]
        pages = self.s3.get_paginator("list_multipart_uploads").paginate(
            Bucket=self.name, MaxUploads=1
        )
        self.assertEqual(
            list(pages.search("Uploads[].UploadId")), [it["UploadId"] for it in uploads]
        )
        self.assertEqual(
            self.b.list_multipart_uploads(Delimiter="/")["CommonPrefixes"], [{"Prefix": "b/"}]
        )
        for upload in uploads:
            self.b.abort_multipart_upload(**upload)
            self.refused(
                404, "NoSuchUpload", self.b.upload_part, PartNumber=1, Body=BODIES[0], **upload
            )
        self.assertNotIn("Uploads", self.b.list_multipart_uploads())
