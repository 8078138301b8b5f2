//! Times the codec on one core, on 32 MiB of normally distributed bfloat16 of which one in a hundred has changed.

use std::hint::black_box;
use std::time::Instant;

use braid_codec::Codec;

const PIECE: usize = 512 << 10;

fn main() {
    let (mut random, mut codec) = (fastrand::Rng::with_seed(1), Codec::default());
    let mut weight = || (((0..6).map(|_| random.f32() - 0.5).sum::<f32>().to_bits() >> 16) as u16).to_le_bytes();
    let old: Vec<u8> = (0..16 << 20).flat_map(|_| weight()).collect();
    let (mut new, mut copy) = (old.clone(), old.clone());
    new.chunks_mut(2).filter(|_| random.u8(..100) == 0).for_each(|it| it[0] = it[0].wrapping_add(1));
    let report = |name: &str, run: &mut dyn FnMut() -> usize| {
        let timed = (0..7).map(|_| (Instant::now(), run())).map(|(began, len)| (began.elapsed(), len));
        let (took, len) = timed.min().expect("it ran");
        let (rate, share) = (old.len() as f64 / took.as_secs_f64() / 1e9, 100.0 * len as f64 / old.len() as f64);
        println!("{name:8} {rate:6.2} GB/s, to {share:6.2}%");
    };
    report("memcpy", &mut || {
        black_box(&mut copy).copy_from_slice(&new);
        new.len()
    });
    let pairs = || old.chunks(PIECE).zip(new.chunks(PIECE));
    report("delta", &mut || pairs().filter_map(|(old, new)| codec.encode_delta(old, new, 2)).map(|it| it.len()).sum());
    let mut coded = vec![Vec::new(); old.len() / PIECE];
    report("encode", &mut || {
        for (piece, out) in new.chunks(PIECE).zip(&mut coded) {
            out.clear();
            codec.encode(piece, 2, out);
        }
        coded.iter().map(Vec::len).sum()
    });
    report("decode", &mut || {
        PIECE * coded.iter().zip(copy.chunks_mut(PIECE)).filter_map(|(it, out)| codec.decode(it, out).ok()).count()
    });
}
