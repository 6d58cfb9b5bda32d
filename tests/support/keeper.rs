//! A Python process in a guest, which keeps data that is nowhere but in its memory.

use super::Guests;

/// Notes each word that it is told, and answers with a hash of its data, fresh randomness and all
/// of its notes. It needs no more of the standard library than the interpreter does to start.
const KEEPER: &str = "
import posix
data, notes = bytearray(posix.urandom(4 << 20)), []
while True:
    notes += open('/dev/shm/question').read().split()
    with open('/dev/shm/answer', 'w') as answer:
        print(hash(bytes(data)), posix.urandom(16).hex(), *notes, file=answer)
";

pub struct Answer {
    /// The same for as long as the process and its data are.
    pub identity: String,
    pub randomness: String,
    pub notes: String,
}

impl Guests {
    /// Boots a new volume with the keeper running in it, and gives the keeper's identity.
    pub fn start_keeper(&self, volume: &str) -> String {
        std::fs::write(self.path("keeper.py"), KEEPER).unwrap();
        self.shell(&format!(
            "mkdir {volume}.root && cp keeper.py {volume}.root
             cp -r --parents /usr/lib/python3.*/{{encodings,os.py}} {volume}.root"
        ));
        self.import_busybox(volume, &["/usr/bin/python3"]);
        self.boot(volume, &["--memory", "160M"]);
        let start = "cd /dev/shm; mkfifo question answer; python3 -BIS /keeper.py 2>/dev/console &";
        self.inside(volume, start);
        self.tell(volume, "").identity
    }

    #[track_caller]
    pub fn tell(&self, volume: &str, note: &str) -> Answer {
        let ask = format!("timeout 100 sh -c 'echo {note} > question; cat answer'");
        let line = self.inside(volume, &format!("cd /dev/shm; {ask}"));
        let mut parts = line.splitn(3, ' ').map(String::from);
        let mut next = || parts.next().unwrap_or_default();
        Answer { identity: next(), randomness: next(), notes: next() }
    }

    /// The volumes that `vm list --all` shows as paused.
    pub fn paused(&self) -> Vec<String> {
        let list = self.json(&["vm", "list", "--all"]);
        let paused = list.as_array().unwrap().iter().filter(|it| it["state"] == "paused");
        paused.map(|sandbox| sandbox["volume"].as_str().unwrap().to_owned()).collect()
    }
}
