//! Kernel names, from made-up tables in each of Linux's layouts.

use super::*;
use crate::kallsyms::KernelImage;

const TEXT: u64 = 0xffff_ffff_9a00_0000;
const PHYSICAL: u64 = 0x100_0000;
const TABLE: u64 = 0x3000;
const SYMBOLS: u32 = 2500;
const FUNCTION_SIZE: u32 = 4;
const IMAGE: KernelImage = KernelImage {
    address: TEXT + 0x10,
    physical: PHYSICAL + 0x10,
};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Layout {
    Linux6_1,
    Linux6_12,
    Linux6_18,
    Linux7,
}

fn name(index: u32) -> String {
    match index {
        1 => "long".repeat(40),
        2 => "a;b <c> 5\n".into(),
        _ => format!("function_{index}"),
    }
}

fn append(table: &mut Vec<u8>, layout: Layout, part: &[u8]) {
    let alignment = if layout == Layout::Linux7 { 4 } else { 8 };
    table.resize(table.len().next_multiple_of(alignment), 0);
    table.extend(part);
}

fn append_addresses(table: &mut Vec<u8>, layout: Layout) {
    append(table, layout, &[]);
    for index in 0..SYMBOLS {
        let offset = index * FUNCTION_SIZE;
        let place = u32::try_from(TABLE + table.len() as u64).unwrap();
        let word = match layout {
            Layout::Linux6_1 | Layout::Linux6_12 => !offset,
            Layout::Linux6_18 => offset,
            Layout::Linux7 => offset.wrapping_sub(place),
        };
        table.extend(word.to_le_bytes());
    }
    if layout != Layout::Linux7 {
        append(table, layout, &TEXT.to_le_bytes());
    }
}

/// Each byte is its own token.
fn table(layout: Layout) -> Vec<u8> {
    let (mut names, mut markers) = (Vec::new(), Vec::new());
    for index in 0..SYMBOLS {
        if index % 256 == 0 {
            markers.extend(u32::try_from(names.len()).unwrap().to_le_bytes());
        }
        let name = format!("T{}", name(index));
        match u8::try_from(name.len()).unwrap() {
            length @ ..0x80 => names.push(length),
            length => names.extend([length, 1]),
        }
        names.extend(name.bytes());
    }
    let tokens = Vec::from_iter((0..=255_u8).flat_map(|byte| [byte.max(1), 0]));
    let index = Vec::from_iter((0..256_u16).flat_map(|token| (2 * token).to_le_bytes()));

    let mut table = Vec::new();
    if layout == Layout::Linux6_1 {
        append_addresses(&mut table, layout);
    }
    for part in [
        &SYMBOLS.to_le_bytes()[..],
        &names,
        &markers,
        &tokens,
        &index,
    ] {
        append(&mut table, layout, part);
    }
    if layout != Layout::Linux6_1 {
        append_addresses(&mut table, layout);
    }
    table
}

fn load(ram: &mut Ram, table: &[u8]) {
    for (page, bytes) in (0..).zip(table.chunks(4096)) {
        ram.write(PHYSICAL + TABLE + 4096 * page, bytes);
    }
}

#[test]
fn each_layout_gives_each_name() {
    for layout in [
        Layout::Linux6_1,
        Layout::Linux6_12,
        Layout::Linux6_18,
        Layout::Linux7,
    ] {
        let mut ram = Ram::default();
        load(&mut ram, &table(layout));
        let symbols = IMAGE
            .read_symbols(&ram)
            .unwrap_or_else(|| panic!("{layout:?}"));
        for index in 0..SYMBOLS - 1 {
            let address = TEXT + u64::from(index * FUNCTION_SIZE + 3);
            assert_eq!(
                symbols.name_of(address),
                Some(name(index).into()),
                "{layout:?}"
            );
        }
        assert_eq!(
            [TEXT - 1, u64::MAX].map(|it| symbols.name_of(it)),
            [None, None]
        );
    }
}

#[test]
fn samples_from_before_and_after_the_symbols_make_one_flame_graph() {
    let mut guest = Guest::new();
    load(&mut guest.ram, &table(Layout::Linux7));
    let user = guest.start(0, b"# my;prog");
    // One large page maps the kernel.
    for (table, shift, entry) in [
        (user.cr3, 39, 0x1001),
        (0x1000, 30, 0x2001),
        (0x2000, 21, PHYSICAL | 0x81),
    ] {
        guest
            .ram
            .write(table + 8 * ((TEXT >> shift) % 512), &entry.to_le_bytes());
    }
    guest.see(user, Activity::User);
    let sample = |guest: &mut Guest, address| guest.see(user, Activity::Kernel { address });
    sample(&mut guest, TEXT + 8);
    assert_eq!(
        guest.report().folded_stacks()[1],
        "__my_prog (1);[kernel] 1"
    );

    let image = guest.observer.unread_kernel().unwrap();
    assert_eq!(guest.observer.unread_kernel(), None);
    guest
        .observer
        .name_kernel(image.read_symbols(&guest.ram).unwrap());
    sample(&mut guest, TEXT + 9);
    sample(&mut guest, 0xffff_ffff_c000_0000);
    let expected = [
        "__my_prog (1);[user] 1",
        "__my_prog (1);[kernel];[modules] 1",
        r"__my_prog (1);[kernel];a_b_<c>_5\n 2",
    ];
    assert_eq!(guest.report().folded_stacks(), expected);
}

#[test]
fn no_damage_to_the_table_causes_a_panic() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut found = 0;
    for layout in [Layout::Linux6_1, Layout::Linux7].repeat(10) {
        let mut table = table(layout);
        // The markers, the tokens and their index are near the end of one layout.
        for reach in [table.len(), 1200] {
            let place = table.len() - 1 - random.usize(..reach);
            table[place] = random.u8(..);
        }
        let mut ram = Ram::default();
        load(&mut ram, &table);
        if let Some(symbols) = IMAGE.read_symbols(&ram) {
            found += 1;
            (0..u64::from(SYMBOLS * FUNCTION_SIZE)).for_each(|it| _ = symbols.name_of(TEXT + it));
        }
    }
    assert!((1..20).contains(&found), "{found}");
}
