use kiln::{DType, Session};

use super::{SESSIONS, group, numbers, refused, spoilt};
use crate::DeviceGroup;

#[test]
fn any_view_of_any_type_is_copied_between_any_two_devices() {
    let group = group();
    for dtype in [DType::F32, DType::BF16, DType::I8, DType::I64, DType::Bool] {
        for from in group.sessions() {
            let whole = from.context().tensor_from_f64(&numbers(35, 1), &[5, 7], dtype).unwrap();
            for view in
                [whole.transpose(0, 1), whole.slice(0, 1..4), whole.slice(1, 2..2)].map(Result::unwrap)
            {
                for to in 0..3 {
                    let copy = group.copy(&view, to).unwrap();
                    assert_eq!(
                        (group.device_of(&copy), copy.dtype(), copy.shape()),
                        (Ok(to), dtype, view.shape())
                    );
                    assert_eq!(copy.to_f64(), view.to_f64());
                }
            }
        }
    }
}

#[test]
fn a_copy_is_its_own_memory_and_counts_in_the_load() {
    let group = group();
    let source = SESSIONS[0].tensor(&vec![1.0f32; 1 << 20], [1 << 20]).unwrap();
    let copies = [0, 2].map(|device| group.copy(&source, device).unwrap());
    source.write(&vec![2.0f32; 1 << 20]).unwrap();
    group.barrier().unwrap();
    assert!(copies.iter().all(|copy| copy.to_vec::<f32>().unwrap().iter().all(|&value| value == 1.0)));
    let loads = [0, 1, 2].map(|device| group.load(device).unwrap());
    assert_eq!(loads.map(|load| load.bytes_received), [4 << 20, 0, 4 << 20]);
    assert!(loads[2].bytes_in_use >= 4 << 20 && loads[2].bytes_reserved >= loads[2].bytes_in_use);
}

#[test]
fn a_failure_crosses_devices_in_a_copy_and_in_an_event() {
    for (from, to) in [(0, 2), (2, 0)] {
        let group = DeviceGroup::new(SESSIONS.iter().map(Session::stream)).unwrap();
        let source = group.session(from).unwrap();
        let (bad, event) = (spoilt(source).unwrap(), source.event());
        refused(group.copy(&bad, to), "out of the range");
        group.wait(to, &event).unwrap();
        assert!(event.is_done());
        refused(group.session(to).unwrap().event().wait(), "out of the range");
    }
}

#[test]
fn all_has_each_device_and_a_software_gpu_gets_no_share_beside_the_cpu() {
    let group = DeviceGroup::all().unwrap();
    let find =
        |backend| group.sessions().position(|session| session.backend() == backend && session.runs_on_host());
    assert!(
        SESSIONS.iter().all(|known| group.sessions().any(|open| open.device().name == known.device().name))
    );
    if let (Some(cpu), Some(software)) = (find("cpu"), find("wgpu")) {
        let b = group.session(cpu).unwrap().empty([512, 512], DType::F32).unwrap();
        let product = crate::ShardedMatmul::new(&group, &b, 512, crate::Split::Rows).unwrap();
        assert_eq!(
            product.shares().fractions()[software],
            0.0,
            "{:?}",
            [cpu, software].map(|at| group.figures(at))
        );
    }
}

#[test]
fn unknown_devices_and_tensors_are_refused() {
    let pair = DeviceGroup::new(SESSIONS[..2].to_vec()).unwrap();
    let foreign = SESSIONS[2].tensor(&[1.0f32], [1]).unwrap();
    refused(DeviceGroup::new([]), "needs a device");
    refused(pair.copy(&foreign, 2), "no device 2 among 2");
    refused(pair.device_of(&foreign), "another session");
}
