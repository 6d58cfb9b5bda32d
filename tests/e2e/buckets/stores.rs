//! The same day's work on each kind of store.

use super::*;

fn work(mut user: User) {
    let mount = user.mounted(
        r#"mkdir -p local/docs/deep; for n in 1 2 3; do echo "text $n" >local/docs/deep/$n; done
           echo odd >'local/100% + a&b é'; echo old >local/gone; echo '{}' >local/typed.json
           head -c 10M /dev/urandom >local/large
           b copy local b:bucket/data; put beside untouched"#,
        "",
    );
    user.shell(
        r#"diff -r local m
           for top in local m; do (
               cd $top; echo more >>large; mv docs papers; rm gone; mkdir -p out/empty
               echo '[]' >edit; mv edit typed.json; seq 1400000 >out/numbers; cp papers/deep/1 out/copy
               printf '#!/bin/sh' >out/run; chmod 750 out/run; chown 12:34 out/run; ln -s run out/link
           ) done
           coppice sync data; same '0 files, 0 B' sed -n 's/^pending: *//p' <(coppice info data)
           coppice create again --bucket $URL --read-only"#,
    );
    let again = user.host.mount("again", "again", &[]);
    user.shell(
        r#"diff -r --no-dereference local again; same '750 12:34' stat -c '%a %u:%g' again/out/run
           fails Read-only touch again/new
           put data/papers/deep/2 theirs; put data/new/file fresh; b deletefile b:bucket/data/papers/deep/3
           coppice refresh data; same theirsfresh cat m/papers/deep/2 m/new/file; test ! -e m/papers/deep/3
           put data/papers/deep/1 outside; echo inside >>m/papers/deep/1
           coppice sync data | grep -q 'someone else wrote it too'
           coppice --json sync data | grep '"conflict_count":1,' >/dev/null
           same outside cat m/papers/deep/1; same $'text 1\ninside' cat m/papers/deep/1.conflict-*
           cp -rL m shown"#,
    );
    drop((mount, again));
    user.host.stop();
    // The GCS emulator gives rclone a broken link for the name with a percent sign.
    user.shell(
        r#"[[ $URL = gs:* ]] && odd='100*' || odd=link
           b copy --exclude link --exclude "$odd" b:bucket/data stored; diff -r -x link -x "$odd" -x empty shown stored
           same untouched b cat b:bucket/beside; same application/json b lsf -F m b:bucket/data/typed.json"#,
    );
}

#[test]
fn minio() {
    let (user, minio, _proxy) = User::of_minio(Host::start());
    work(user);
    assert_eq!(minio.open_upload_count().unwrap(), 0);
}

#[test]
fn azurite() {
    let azure = Emulator::azure().unwrap();
    let rclone = [
        ("TYPE", "azureblob"),
        ("ENDPOINT", &*azure.endpoint),
        ("ACCOUNT", Emulator::AZURE_ACCOUNT),
        ("KEY", Emulator::AZURE_KEY),
    ];
    let mut user = User::new(Host::start(), "az", azure.environment.clone(), &rclone);
    user.environment.insert("AZURE_STORAGE_ENDPOINT".into(), azure.endpoint.clone());
    work(user);
}

#[test]
fn a_gcs_emulator() {
    let gcs = Emulator::gcs("bucket").unwrap();
    let api = format!("{}/storage/v1/", gcs.endpoint);
    let rclone =
        [("TYPE", "gcs"), ("ENDPOINT", &*api), ("ANONYMOUS", "true"), ("NO_CHECK_BUCKET", "true")];
    let mut user = User::new(Host::start(), "gs", gcs.environment.clone(), &rclone);
    user.environment.insert("STORAGE_EMULATOR_HOST".into(), gcs.endpoint.clone());
    work(user);
}

#[test]
fn the_gateway_lists_reads_and_writes_through_to_the_bucket() {
    let (mut user, _minio, _proxy) = User::of_minio(Host::start_with(&["--s3", "127.0.0.1:0"]));
    let access = user.host.s3();
    let endpoint = format!("http://{}", access.address);
    let settings = [
        ("TYPE", "s3"),
        ("PROVIDER", "Other"),
        ("ENDPOINT", &endpoint),
        ("ACCESS_KEY_ID", &access.key_id),
        ("SECRET_ACCESS_KEY", &access.secret),
        ("NO_CHECK_BUCKET", "true"),
    ];
    user.environment
        .extend(settings.map(|(name, value)| (format!("RCLONE_CONFIG_G_{name}"), value.into())));
    user.shell(
        r#"put data/a/b/one.html one; put data/c/two two; put data/odd$'\t'"+ %41" odd; seq 400000 >long
           b copyto long b:bucket/data/d/long; coppice create data --bucket $URL
           same two b cat g:data/c/two; b cat g:data/d/long | cmp - long
           same "$(b lsf -R --files-only b:bucket/data | sort)" sort <(b lsf -R --fast-list --files-only g:data)
           b lsf -F m g:data/a/b/one.html | grep -q text/html
           b copyto -M --metadata-set colour=red --header-upload 'Content-Type: text/x-new' long g:data/new/file
           b copyto g:data/c/two g:data/c/copy; b deletefile g:data/c/two; coppice sync data
           same copy b lsf b:bucket/data/c; same two b cat b:bucket/data/c/copy"#,
    );
    let _mount = user.host.mount("data", "m", &[]);
    user.shell(
        r#"echo more >>m/new/file; coppice sync data; about=$(b lsjson -M b:bucket/data/new/file)
           grep -q text/x-new <<<"$about"; grep -q '"colour":"red"' <<<"$about""#,
    );
}

#[test]
fn a_search_of_many_small_files_finds_each() {
    let (user, _minio, _proxy) = User::of_minio(Host::start());
    // Directories hold both files and directories, so listings go on while files are read.
    let setup = "for number in {0..99}; do
            directory=tree
            for ((rest = number; rest > 0; rest /= 8)); do directory+=/d$((rest % 8)); done
            mkdir -p $directory; head -c 108K /dev/urandom | split -b 9K - $directory/f
        done; b copy --transfers 16 --s3-no-head --no-check-dest tree b:bucket/data";
    let _mount = user.mounted(setup, "");
    assert_eq!(user.shell("grep -rc absent m | wc -l || test ${PIPESTATUS[0]} = 1"), "1200\n");
}
