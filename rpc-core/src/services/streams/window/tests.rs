use super::*;
use crate::kernel::buffer::Buffer;
use crate::kernel::error::ErrorKind;
use crate::kernel::message::Message;

fn kept(number: u8, bytes: usize) -> Kept {
    let buffers = vec![Buffer::from_vec(vec![0u8; bytes])];
    let message = Message { payload: vec![number], buffers, ..Message::default() };
    Kept { item: Item::shared(message), _references: Vec::new() }
}

fn pull(taken: u64, received: u64, window: usize) -> Pull {
    Pull { taken, received, window: window.try_into().unwrap() }
}

/// Notes the pull, makes items of `bytes` while there is room, and answers.
fn serve(window: &mut Window, pull: Pull, bytes: usize) -> (Vec<u8>, Option<u64>) {
    window.note(pull).unwrap();
    while window.has_room() {
        window.push(kept(window.made() as u8, bytes));
    }
    let Batch { items, then } = window.batch(pull).unwrap().unwrap();
    let numbers = items.into_iter().map(|item| item.into_message().payload[0]).collect();
    (numbers, if let Then::PullAt(position) = then { Some(position) } else { None })
}

#[test]
fn the_window_moves_by_halves() {
    let window = &mut Window::new(Limits::default());
    assert_eq!(serve(window, pull(0, 0, 4), 1), (vec![0, 1, 2, 3], Some(2)));
    assert_eq!(serve(window, pull(2, 4, 4), 1), (vec![4, 5], Some(4)));
    assert_eq!(window.kept.len(), 4);
}

#[test]
fn a_window_that_shrinks_stalls_nobody() {
    let window = &mut Window::new(Limits::default());
    serve(window, pull(0, 0, 4), 1);
    assert_eq!(serve(window, pull(2, 4, 1), 1), (vec![4], Some(5)));
}

#[test]
fn bytes_bound_the_window_and_a_larger_item_passes_alone() {
    let window = &mut Window::new(Limits { credit_bytes: 1 << 20, ..Limits::default() });
    assert_eq!(serve(window, pull(0, 0, 99), 400 << 10), (vec![0, 1, 2], Some(2)));
    assert_eq!(serve(window, pull(3, 3, 99), 2 << 20), (vec![3], Some(4)));
}

#[test]
fn a_batch_keeps_within_the_limits_of_a_message() {
    let window = &mut Window::new(Limits { message_bytes: 1024, ..Limits::default() });
    assert_eq!(serve(window, pull(0, 0, 8), 400).0, [0, 1]);
    let window = &mut Window::new(Limits { buffers: 3, ..Limits::default() });
    assert_eq!(serve(window, pull(0, 0, 8), 1).0, [0, 1, 2]);
}

#[test]
fn a_late_pull_changes_nothing_and_an_impossible_one_is_refused() {
    let window = &mut Window::new(Limits::default());
    serve(window, pull(0, 0, 4), 1);
    assert_eq!(serve(window, pull(3, 3, 4), 1).0, [3, 4, 5, 6]);
    assert!(window.note(pull(0, 0, 99)).unwrap().is_empty() && !window.has_room());
    assert!(window.batch(pull(0, 0, 99)).unwrap().is_err());
    for impossible in [pull(8, 8, 4), pull(5, 4, 4), pull(u64::MAX, u64::MAX, 4)] {
        assert_eq!(window.note(impossible).err().unwrap().kind(), ErrorKind::Invalid);
    }
}
