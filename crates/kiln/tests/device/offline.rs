//! What an H100 would be given, checked with no GPU.

use kiln::{
    DType, Op, Tensor,
    cubecl::{
        prelude::{Im2colArgs, TensorMapFormat, TensorMapSwizzle, TiledArgs},
        server::{KernelResource, TensorMapBinding},
    },
    ops::{Activation, AdamW, AdamWSettings, Attention, IndexSelect, Linear, Matmul},
};
use kiln_check::{
    cuda::{Arch, Toolkit, compile, faults},
    offline::Offline,
};
use kiln_launch::{
    TensorMapBuilder, Variant,
    runtime::RecordedLaunch,
    tensor_map::{Slide, Swizzle},
};

use crate::{
    say,
    tensor_maps::{Job, Probe, VIEWS, counted},
};

fn load(x: &Tensor, map: TensorMapBuilder, rank: usize) -> Probe {
    Probe { x: x.clone(), job: Job::Load { map, memory_order: false }, shape: vec![1], at: vec![0; rank] }
}

fn launched(gpu: &Offline, op: &impl Op) -> RecordedLaunch {
    let context = gpu.context();
    context.run(op, None, None).unwrap();
    context.event().wait().unwrap();
    gpu.launches().pop().unwrap()
}

fn descriptor(launch: RecordedLaunch) -> Option<TensorMapBinding> {
    launch.arguments.resources.into_iter().find_map(|resource| match resource {
        KernelResource::TensorMap(map) => Some(map),
        KernelResource::Buffer(_) => None,
    })
}

#[test]
fn the_driver_gets_a_descriptor_that_keeps_its_rules() {
    let h100 = Offline::new(Arch::Sm90a);
    let tiled = |index: usize| {
        let (shape, strides, offset, sides) = VIEWS[index];
        let x = counted(h100.context(), DType::F32, shape, strides, offset);
        let map =
            TensorMapBuilder::tiled(&x, sides).swizzle(if index == 2 { Swizzle::B32 } else { Swizzle::None });
        descriptor(launched(&h100, &load(&x, map, shape.len())))
    };
    let facts = |TensorMapBinding { binding, map }| {
        let TensorMapFormat::Tiled(TiledArgs { tile_size }) = &map.format else { panic!("{map:?}") };
        let lists = [map.metadata.shape().to_vec(), map.metadata.strides().to_vec(), tile_size.to_vec()];
        (binding.offset_start, lists, map.swizzle)
    };
    // The middle dimensions trade places, so that strides fall.
    let sorted = [vec![3, 7, 5, 13], vec![560, 80, 16, 1], vec![1, 4, 1, 8]];
    assert_eq!(tiled(2).map(facts), Some((Some(64), sorted, TensorMapSwizzle::B32)));
    // A broadcast dimension has one element, and those of one element a stride that spans the rest.
    let single = [vec![1, 1, 6, 16], vec![96, 96, 16, 1], vec![1, 2, 3, 8]];
    assert_eq!(tiled(3).map(facts), Some((Some(0), single, TensorMapSwizzle::None)));
    assert!((5..VIEWS.len()).all(|index| tiled(index).is_none()));

    let x = h100.context().empty(&[2, 9, 9, 8], DType::F16).unwrap();
    let window = [Slide { padding: 1, ..Slide::new(3) }, Slide { stride: 2, dilation: 3, ..Slide::new(2) }];
    let map =
        descriptor(launched(&h100, &load(&x, TensorMapBuilder::im2col(&x, window, [32, 8]), 3))).unwrap().map;
    assert_eq!(map.format, TensorMapFormat::Im2col(Im2colArgs::new(vec![-1, 0], vec![-1, -3], 8, 32)));
    assert_eq!(map.elem_stride.to_vec(), [1, 1, 2, 1]);
}

fn toolkit() -> Option<Toolkit> {
    let missing = |error: &String| {
        assert!(std::env::var_os("CI").is_none(), "{error}");
        say(&format!("\nNOT RUN, the offline CUDA compile: {error}"));
    };
    Toolkit::find().inspect_err(missing).ok()
}

/// The operators' own cases are too small for the wide tile, and row-major.
#[test]
fn the_wide_hopper_tile_compiles_cleanly_for_every_layout_and_epilogue() {
    let Some(toolkit) = toolkit() else { return };
    let gpu = Offline::new(Arch::Sm90a);
    let context = gpu.context();
    let blank = |shape: &[usize]| context.empty(shape, DType::BF16).unwrap();
    let (x, row) = (blank(&[4096, 4096]), blank(&[4096]));
    let sides = [x.clone(), x.transpose(0, 1).unwrap()];
    for (a, b) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
        context.run(&Matmul::new(&sides[a], &sides[b]), None, Some("hopper")).unwrap();
    }
    let fused = Linear::new(&x, &x).bias(&row).activation(Activation::Gelu).residual(&x);
    let gated = Linear::new(&x, &blank(&[2, 4096, 4096])).gated().activation(Activation::Silu);
    for op in [fused, gated] {
        context.run(&op, None, Some("hopper")).unwrap();
    }
    context.event().wait().unwrap();
    let kernels = gpu.launches();
    assert_eq!(kernels.len(), 6);
    for (index, launch) in kernels.iter().enumerate() {
        let code = compile(&*launch.kernel, Arch::Sm90a, &toolkit).unwrap();
        let claims = ["HGMMA.64x256x16", "UTMALDG.MULTICAST", "UTMASTG"];
        assert_eq!(faults(&[code], &claims, Arch::Sm90a), [""; 0], "kernel {index}");
    }
}

#[test]
fn every_kind_of_box_compiles_to_tma() {
    let Some(toolkit) = toolkit() else { return };
    let h100 = Offline::new(Arch::Sm90a);
    let has = |op: Probe, instruction: String| {
        let code = compile(&*launched(&h100, &op).kernel, Arch::Sm90a, &toolkit).unwrap();
        assert_eq!(code.count(&instruction), 1, "{instruction} in {}", code.listing);
    };
    for rank in 1..=5 {
        let (shape, sides) = (vec![8; rank], [vec![2; rank - 1], vec![8]].concat());
        let x = h100.context().empty(&shape, DType::BF16).unwrap();
        has(load(&x, TensorMapBuilder::tiled(&x, sides.clone()), rank), format!("UTMALDG.{rank}D"));
        if rank >= 3 {
            let map = TensorMapBuilder::im2col(&x, vec![Slide::new(3); rank - 2], [16, 8]);
            has(load(&x, map, 3), format!("UTMALDG.{rank}D.IM2COL"));
        }
        has(Probe { x, job: Job::Store { sides }, shape, at: vec![0; rank] }, format!("UTMASTG.{rank}D"));
    }
}

#[test]
fn an_offline_gpu_has_none_of_an_earlier_ones_launches() {
    let multiplied = |times| {
        let gpu = Offline::new(Arch::Sm80);
        let x = gpu.context().empty(&[64, 64], DType::F32).unwrap();
        (0..times).for_each(|_| drop(gpu.context().run(&Matmul::new(&x, &x), None, None).unwrap()));
        gpu
    };
    let once = multiplied(1).launches().len();
    drop(multiplied(5));
    assert!(once > 0 && multiplied(2).launches().len() == 2 * once);
}

#[test]
fn an_unproven_variant_runs_only_by_name() {
    let gpu = Offline::new(Arch::Sm90a);
    let context = gpu.context();
    let x = context.empty(&[1, 8, 2048, 128], DType::BF16).unwrap();
    let (product, attention) = (Matmul::new(&x, &x.transpose(2, 3).unwrap()), Attention::new(&x, &x, &x));
    assert_eq!(context.prepare(&product, None).unwrap().variant(), "mma_deep");
    assert_eq!(context.prepare(&attention, None).unwrap().variant(), "mma");
    assert_eq!(context.prepare(&product, Some("hopper")).unwrap().plan().grid.cubes, 132);
    assert_eq!(context.prepare(&attention, Some("hopper")).unwrap().plan().grid.units, 384);
}

#[test]
fn a_small_result_with_a_long_sum_goes_to_split_k_before_hopper() {
    let gpu = Offline::new(Arch::Sm90a);
    let order = |[m, k, n]: [usize; 3]| {
        let [a, b] = [[m, k], [k, n]].map(|shape| gpu.context().empty(&shape, DType::BF16).unwrap());
        let problem = Matmul::new(&a, &b).problem().unwrap();
        let plans = Matmul::plans(&problem, gpu.context().device());
        (plans[0].variant.name(), plans[0].grid.cubes)
    };
    let (variant, cubes) = order([128, 16384, 128]);
    assert!(variant == "mma_split" && cubes >= 66, "{variant} on {cubes} cubes");
    assert_eq!(order([4096; 3]), ("hopper", 132));
}

#[test]
fn a_pass_on_one_architecture_proves_nothing_of_another() {
    #[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
    struct Tma;
    impl Variant for Tma {
        const NAMES: &[&str] = &["tma", "plain"];
        const UNPROVEN: &[&str] = &["tma"];
        const PROVEN_ON: &[(&str, u32)] = &[("tma", 90)];

        fn name(&self) -> &'static str {
            "tma"
        }
    }
    let is_proven = |name| Arch::ALL.map(|arch| Tma::is_proven(name, Offline::new(arch).context().device()));
    assert_eq!((is_proven("tma"), is_proven("plain")), ([false, false, false, true, false], [true; 5]));
}

#[test]
fn on_blackwell_a_small_tensor_travels_by_the_copy() {
    let has_descriptor = |arch, rows| {
        let gpu = Offline::new(arch);
        let x = gpu.context().empty(&[rows, 64], DType::F32).unwrap();
        descriptor(launched(&gpu, &load(&x, TensorMapBuilder::tiled(&x, [8, 8]), 2))).is_some()
    };
    let cases = [(Arch::Sm120, 512), (Arch::Sm120, 513), (Arch::Sm90a, 512)];
    assert_eq!(cases.map(|(arch, rows)| has_descriptor(arch, rows)), [false, true, true]);
}

#[test]
fn an_update_after_a_checked_index_compiles_with_its_guard() -> kiln::Result<()> {
    let Some(toolkit) = toolkit() else { return Ok(()) };
    let gpu = Offline::new(Arch::Sm90a);
    let context = gpu.context();
    let [table, weight, m, v] = [(); 4].map(|()| context.empty(&[64, 64], DType::F32).unwrap());
    let grad = context.run(&IndexSelect::new(&table, 0, &context.empty(&[64], DType::I32)?), None, None)?;
    let adamw = AdamW::new(AdamWSettings::default(), 1).tensor(&weight, &grad, &m, &v);
    context.run_all(&adamw, &adamw.state(), None)?;
    let launches = gpu.launches();
    let codes: Vec<_> =
        launches.iter().map(|launch| compile(&*launch.kernel, Arch::Sm90a, &toolkit).unwrap()).collect();
    assert_eq!(faults(&codes, &[], Arch::Sm90a), [""; 0]);
    let (update, source) = (launches.last().unwrap(), &codes.last().unwrap().source);
    // The driver gets the buffers in order, so the guard must be the last of the kernel's, and the first to be read.
    let (head, _) = source.split_once("return;").expect("a guarded kernel returns early");
    let last = head.split("__restrict__ ").nth(update.arguments.resources.len()).unwrap();
    let guard = last.split([',', ')']).next().unwrap();
    assert!(head.contains(&format!("&{guard}[")), "{head}");
    Ok(())
}
