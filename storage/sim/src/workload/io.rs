//! Requests to an attached volume.

use std::ops::Range;
use std::time::Duration;

use coppice_device::{BlockDevice, DeviceError, SECTOR_BYTES, Write};
use coppice_engine::{BlockVolume, VolumeName};
use tokio::time::sleep;

use super::Workload;
use crate::model::{Moment, Piece, SECTORS_PER_BLOCK, Stamp, stamps};

/// R2's "a few seconds".
const UNFLUSHED_AGE_MAX: Duration = Duration::from_secs(4);
/// About when an idle log is closed.
const IDLE_MS: Range<u64> = 299_000..303_000;

/// Whether the device still has its writer. It takes no I/O to tell.
pub(super) async fn is_alive(device: &BlockVolume) -> bool {
    device.read(0, &mut []).await.is_ok()
}

pub(crate) fn all_sectors(device: &BlockVolume) -> Range<u64> {
    0..device.size_bytes() / SECTOR_BYTES
}

fn length_bytes(sectors: &Range<u64>) -> u64 {
    (sectors.end - sectors.start) * SECTOR_BYTES
}

pub(crate) async fn read(
    device: &BlockVolume,
    sectors: &Range<u64>,
) -> Result<Vec<Stamp>, DeviceError> {
    let mut buffer = vec![0xa5; length_bytes(sectors) as usize];
    device.read(sectors.start * SECTOR_BYTES, &mut buffer).await?;
    Ok(stamps(sectors.start, &buffer))
}

pub(crate) async fn send(device: &BlockVolume, pieces: &[Piece]) -> Result<(), DeviceError> {
    if let [Piece { sectors, stamp: 0, .. }] = pieces {
        return device.write_zeroes(sectors.start * SECTOR_BYTES, length_bytes(sectors)).await;
    }
    let data = Vec::from_iter(pieces.iter().map(Piece::bytes));
    let writes = pieces.iter().zip(&data);
    let writes =
        writes.map(|(piece, data)| Write { offset: piece.sectors.start * SECTOR_BYTES, data });
    device.write(&Vec::from_iter(writes)).await
}

impl Workload<'_> {
    pub(super) async fn request(&self, name: &VolumeName, device: &BlockVolume) {
        match self.dice.within(0..40) {
            0..20 => _ = self.change(name, device, self.some_writes(device)).await,
            20..23 => {
                let sectors = self.some_sectors(device, self.dice.one_of([2, 8, 100]));
                self.change(name, device, vec![Piece { sectors, stamp: 0, has_gaps: false }]).await;
            }
            23..28 => _ = self.flush(name, device).await,
            28..37 => self.read_some(name, device).await,
            37 | 38 => self.ask_allocation(name, device).await,
            _ => self.wait_for_sync(name, device).await,
        }
    }

    fn some_sectors(&self, device: &BlockVolume, blocks_max: u64) -> Range<u64> {
        let (end, grain) = (all_sectors(device).end, self.dice.one_of([1, 8, 8, 8]));
        let start = self.dice.within(0..end) / grain * grain;
        let length = self.dice.within(1..=blocks_max * SECTORS_PER_BLOCK).next_multiple_of(grain);
        start..end.min(start + length)
    }

    pub(super) fn some_writes(&self, device: &BlockVolume) -> Vec<Piece> {
        let piece = |_| Piece {
            sectors: self.some_sectors(device, self.dice.one_of([1, 1, 1, 3, 12])),
            stamp: self.model().serial(),
            has_gaps: self.dice.one_in(6),
        };
        (0..self.dice.one_of([1, 1, 2, 6])).map(piece).collect()
    }

    pub(super) async fn change(
        &self,
        name: &VolumeName,
        device: &BlockVolume,
        pieces: Vec<Piece>,
    ) -> Option<()> {
        let began = self.tick();
        self.weather.note(format_args!("at {began} {name} is sent {pieces:?}"));
        self.volume(name).head.history.begin(began, &pieces);
        let what = if pieces[0].stamp == 0 { "trim" } else { "write" };
        let outcome = self.impatiently(send(device, &pieces)).await;
        let outcome = outcome.and_then(|outcome| self.judge(what, outcome));
        let now = self.tick();
        self.volume(name).head.history.end(began, now, outcome.is_some());
        outcome
    }

    pub(super) async fn flush(&self, name: &VolumeName, device: &BlockVolume) -> Option<()> {
        let began = self.tick();
        self.judge("flush", self.impatiently(device.flush()).await?)?;
        self.is_durable(name, began);
        Some(())
    }

    pub(super) fn is_durable(&self, name: &VolumeName, before: Moment) {
        self.weather.note(format_args!("{name} is durable before {before}"));
        let mut volume = self.volume(name);
        volume.durable = volume.durable.max(before);
    }

    async fn wait_for_sync(&self, name: &VolumeName, device: &BlockVolume) {
        let began = self.tick();
        if self.weather.climate(|climate| climate.stall_one_in) == 0 {
            let idle = Duration::from_millis(self.dice.within(IDLE_MS));
            sleep(if self.dice.one_in(10) { idle } else { UNFLUSHED_AGE_MAX }).await;
            if is_alive(device).await {
                self.weather.count("operations", "wait for an unasked sync");
                self.is_durable(name, began);
            }
        }
    }

    async fn read_some(&self, name: &VolumeName, device: &BlockVolume) {
        let (began, sectors) =
            (self.tick(), self.some_sectors(device, self.dice.one_of([1, 4, 40])));
        let Some(outcome) = self.impatiently(read(device, &sectors)).await else { return };
        if let Some(shown) = self.judge("read", outcome) {
            self.check_live(name, began, sectors.start, &shown);
        }
    }

    async fn ask_allocation(&self, name: &VolumeName, device: &BlockVolume) {
        let (began, sectors) = (self.tick(), self.some_sectors(device, 100));
        let (offset, count_max) = (sectors.start * SECTOR_BYTES, self.dice.within(1..20));
        let outcome = device.allocation(offset, length_bytes(&sectors), count_max).await;
        let Some(stretches) = self.judge("allocation", outcome) else { return };
        assert!((1..=count_max).contains(&stretches.len()), "{stretches:?} for {count_max}");
        let mut sector = sectors.start;
        for stretch in stretches {
            let end = sector + stretch.length / SECTOR_BYTES;
            assert!(sector < end && end <= sectors.end, "{stretch:?} does not fit {sectors:?}");
            // Each block of a hole may have been seen at a moment of its own.
            for sector in
                (sector..end).step_by(SECTORS_PER_BLOCK as usize).filter(|_| !stretch.is_data)
            {
                self.check_live(name, began, sector, &[0]);
            }
            sector = end;
        }
    }

    fn check_live(&self, name: &VolumeName, began: Moment, first_sector: u64, shown: &[Stamp]) {
        let window = began..self.tick();
        if let Err(why) = self.volume(name).head.history.explains(window, first_sector, shown) {
            panic!("a read of {name} is wrong: {why}");
        }
    }
}
