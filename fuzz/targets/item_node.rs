#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    coppice_fuzz_parsers::item_node(input);
});
