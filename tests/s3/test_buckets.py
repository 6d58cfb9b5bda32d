"""Buckets and their configuration: versioning, Object Lock, lifecycle rules and CORS."""

from datetime import UTC, datetime, timedelta

from harness import ENDPOINT, MIB, Case, OnBucket, client, coppice, send, signed

LATER = datetime.now(UTC).replace(microsecond=0) + timedelta(days=1)


class Buckets(Case):
    def test_making_and_deleting(self):
        self.refused(400, "InvalidBucketName", self.s3.create_bucket, Bucket="a.b.c")
        listed = self.s3.list_buckets(Prefix=self.name)["Buckets"]
        self.assertEqual([bucket["Name"] for bucket in listed], [self.name])
        self.b.put_object(Key="d/k")
        self.refused(409, "BucketNotEmpty", self.b.delete_bucket)
        self.b.delete_object(Key="d/k")
        self.b.delete_bucket()
        self.refused(404, "NoSuchBucket", self.b.list_objects_v2)
        placed = self.new_bucket(CreateBucketConfiguration={"LocationConstraint": "eu-west-1"})
        self.assertEqual(placed.get_bucket_location()["LocationConstraint"], "eu-west-1")

    def test_creating_a_bucket_again(self):
        self.b.put_object(Key="k")
        self.b.create_bucket()
        self.assertEqual(self.keys(), ["k"])
        owned = (409, "BucketAlreadyOwnedByYou")
        elsewhere = {"CreateBucketConfiguration": {"LocationConstraint": "eu-west-1"}}
        self.refused(*owned, self.b.create_bucket, **elsewhere)
        self.refused(*owned, self.b.create_bucket, ObjectLockEnabledForBucket=True)
        self.refused(*owned, self.new_bucket(**elsewhere).create_bucket)

    def test_what_a_bucket_is_created_with(self):
        tags = [{"Key": "team", "Value": "a & b"}]
        made = self.new_bucket(
            CreateBucketConfiguration={"LocationConstraint": "moon-1", "Tags": tags},
            ObjectOwnership="BucketOwnerEnforced",
        )
        self.assertEqual(made.get_bucket_tagging()["TagSet"], tags)
        for region, expected in (("moon-1", ["moon-1"]), ("us-east-1", [])):
            listed = self.s3.list_buckets(Prefix=made.bucket, BucketRegion=region)["Buckets"]
            self.assertEqual([bucket["BucketRegion"] for bucket in listed], expected)
        self.refused(400, "InvalidArgument", self.new_bucket, ObjectOwnership="Nobody")
        directory = {"Bucket": {"Type": "Directory"}}
        self.refused(501, "NotImplemented", self.new_bucket, CreateBucketConfiguration=directory)

    def test_a_download_ends_with_its_bucket_and_no_sooner(self):
        self.b.put_object(Key="k", Body=bytes(32 * MIB))
        with self.b.get_object(Key="k")["Body"] as unread:
            self.refused(409, "BucketNotEmpty", self.b.delete_bucket)
            self.assertEqual(len(unread.read()), 32 * MIB)
        with self.b.get_object(Key="k")["Body"]:
            self.b.delete_object(Key="k")
            self.b.delete_bucket()

    def test_a_checkpoint_is_a_bucket_that_cannot_change(self):
        self.b.put_object(Key="k", Body=b"then")
        coppice("checkpoint", self.name, "v1.0")
        self.b.put_object(Key="k", Body=b"now")
        then = OnBucket(self.s3, f"{self.name}--v1.0")
        self.refused(403, "AccessDenied", then.delete_object, Key="k")
        self.refused(403, "AccessDenied", then.delete_bucket)
        self.b.copy_object(Key="k", CopySource=f"{then.bucket}/k")
        self.assertEqual(self.read("k"), b"then")

    def test_versions_and_delete_markers(self):
        self.b.put_object(Key="k", Body=b"null")
        self.b.put_bucket_versioning(VersioningConfiguration={"Status": "Enabled"})
        version = self.b.put_object(Key="k", Body=b"new")["VersionId"]
        marker = self.b.delete_object(Key="k")["VersionId"]
        self.assertEqual(
            self.refused(404, "NoSuchKey", self.b.get_object, Key="k")["x-amz-delete-marker"],
            "true",
        )
        self.refused(405, "MethodNotAllowed", self.b.get_object, Key="k", VersionId=marker)
        self.refused(409, "BucketNotEmpty", self.b.delete_bucket)
        listing = self.b.list_object_versions()
        self.assertEqual([it["VersionId"] for it in listing["Versions"]], [version, "null"])
        self.assertTrue(listing["DeleteMarkers"][0]["IsLatest"])
        self.assertTrue(self.b.delete_object(Key="k", VersionId=marker)["DeleteMarker"])
        self.assertEqual((self.read("k"), self.read("k", VersionId="null")), (b"new", b"null"))
        self.b.delete_object(Key="k", VersionId=version)
        self.refused(404, "NoSuchVersion", self.b.get_object, Key="k", VersionId=version)

    def locked(self, bucket, **lock):
        return {"Key": "k", "VersionId": bucket.put_object(Key="k", **lock)["VersionId"]}

    def test_retention(self):
        bucket, bypass = (
            self.new_bucket(ObjectLockEnabledForBucket=True),
            {"BypassGovernanceRetention": True},
        )
        sandbox = OnBucket(client(coppice("token", "create", bucket.bucket)), bucket.bucket)
        for mode in ("GOVERNANCE", "COMPLIANCE"):
            version = self.locked(bucket, ObjectLockMode=mode, ObjectLockRetainUntilDate=LATER)
            longer = {"Mode": mode, "RetainUntilDate": LATER + timedelta(days=1)}
            bucket.put_object_retention(Retention=longer, **version)
            self.assertEqual(bucket.get_object_retention(**version)["Retention"], longer)
            shorter = {**longer, "RetainUntilDate": LATER}
            self.refused(
                403, "AccessDenied", bucket.put_object_retention, Retention=shorter, **version
            )
            self.refused(403, "AccessDenied", bucket.delete_object, **version)
            self.refused(403, "AccessDenied", sandbox.delete_object, **version, **bypass)
            if mode == "GOVERNANCE":
                bucket.delete_object(**version, **bypass)
            else:
                self.refused(403, "AccessDenied", bucket.delete_object, **version, **bypass)
        suspend = {"VersioningConfiguration": {"Status": "Suspended"}}
        self.refused(409, "InvalidBucketState", bucket.put_bucket_versioning, **suspend)

    def test_legal_holds_and_default_retention(self):
        self.refused(
            400, "InvalidRequest", self.b.put_object, Key="k", ObjectLockLegalHoldStatus="ON"
        )
        rule = {"DefaultRetention": {"Mode": "GOVERNANCE", "Days": 2}}
        lock = {"ObjectLockConfiguration": {"ObjectLockEnabled": "Enabled", "Rule": rule}}
        self.refused(409, "InvalidBucketState", self.b.put_object_lock_configuration, **lock)
        self.b.put_bucket_versioning(VersioningConfiguration={"Status": "Enabled"})
        self.b.put_object_lock_configuration(**lock)
        self.assertLessEqual(lock.items(), self.b.get_object_lock_configuration().items())
        version = self.locked(self.b, ObjectLockLegalHoldStatus="ON")
        self.assertGreater(self.b.head_object(**version)["ObjectLockRetainUntilDate"], LATER)
        self.refused(
            403, "AccessDenied", self.b.delete_object, BypassGovernanceRetention=True, **version
        )
        self.b.put_object_legal_hold(LegalHold={"Status": "OFF"}, **version)
        self.b.delete_object(BypassGovernanceRetention=True, **version)

    def test_lifecycle_rules(self):
        def configure(*rules):
            self.b.put_bucket_lifecycle_configuration(LifecycleConfiguration={"Rules": rules})

        self.refused(404, "NoSuchLifecycleConfiguration", self.b.get_bucket_lifecycle_configuration)
        past = {"Date": datetime(2020, 1, 1, tzinfo=UTC)}
        rules = [
            {"ID": "old", "Status": "Enabled", "Filter": {"Prefix": "old/"}, "Expiration": past},
            {"ID": "all", "Status": "Enabled", "Filter": {}, "Expiration": {"Days": 9}},
            {"ID": "off", "Status": "Disabled", "Filter": {}, "Expiration": past},
        ]
        self.b.put_object(Key="old/k")
        configure(*rules)
        self.assertEqual(self.b.get_bucket_lifecycle_configuration()["Rules"], rules)
        self.assertIn('rule-id="all"', self.b.put_object(Key="k")["Expiration"])
        coppice("gc")
        self.assertEqual(self.keys(), ["k"])
        self.refused(
            400, "InvalidArgument", lambda: configure({**rules[1], "Expiration": {"Days": 0}})
        )
        moving = {**rules[1], "Transitions": [{"Days": 1, "StorageClass": "GLACIER"}]}
        self.refused(501, "NotImplemented", lambda: configure(moving))

    def test_cors(self):
        rule = {
            "AllowedOrigins": ["https://*.example"],
            "AllowedMethods": ["PUT"],
            "AllowedHeaders": ["x-*"],
        }
        self.b.put_bucket_cors(CORSConfiguration={"CORSRules": [rule]})
        self.assertEqual(self.b.get_bucket_cors()["CORSRules"], [rule])
        origin, url = {"Origin": "https://app.example"}, f"{ENDPOINT}/{self.name}/k"
        asking = {
            **origin,
            "Access-Control-Request-Method": "PUT",
            "Access-Control-Request-Headers": "X-A",
        }
        for status, reply in (
            (200, send("OPTIONS", url, None, asking)),
            (403, send("PUT", url, b"", origin)),
        ):
            self.assertEqual(
                (reply[0], reply[1]["Access-Control-Allow-Origin"]), (status, origin["Origin"])
            )
        self.assertEqual(
            send("OPTIONS", url, None, {**asking, "Origin": "https://other.test"})[0], 403
        )

    def test_what_is_not_implemented_changes_nothing(self):
        self.b.put_object(Key="k", Body=b"x", ACL="private", ServerSideEncryption="AES256")
        acl = self.b.get_object_acl(Key="k")
        self.b.put_bucket_acl(AccessControlPolicy={"Owner": acl["Owner"], "Grants": acl["Grants"]})
        unsupported = {
            "ACL": "public-read",
            "ServerSideEncryption": "aws:kms",
            "StorageClass": "GLACIER",
        }
        for name, value in {
            **unsupported,
            "WriteOffsetBytes": 1,
            "SSECustomerKey": "k" * 32,
        }.items():
            self.refused(501, "NotImplemented", self.b.put_object, Key="k", **{name: value})
        dated = {"If-Unmodified-Since": "Sat, 01 Jan 2000 00:00:00 GMT"}
        self.answered(501, "NotImplemented", signed("PUT", f"/{self.name}/k", b"", dated))
        self.refused(501, "NotImplemented", self.b.put_bucket_policy, Policy="{}")
        for method, path in (
            ("PUT", "/k?renameObject"),
            ("DELETE", "/k?retention"),
            ("DELETE", "?novel"),
        ):
            self.answered(501, "NotImplemented", signed(method, f"/{self.name}{path}"))
        self.assertEqual(self.read("k"), b"x")
