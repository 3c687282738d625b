//! Host structs inside kernels.

use kiln::{
    DType, Result, Session, Tensor, bf16,
    cubecl::{self, prelude::*},
    f16,
};
use kiln_launch::{Grid, Lend, Lent, launch, lend::Plain};

use crate::SESSIONS;

#[derive(Lend)]
struct Column<T: Plain> {
    step: T,
    values: Vec<T>,
}

#[derive(Lend)]
struct Table {
    count: usize,
    negate: bool,
    floats: Column<f32>,
    halves: Column<f16>,
    nothing: Vec<i32>,
    longs: Option<Column<i64>>,
    lengths: Box<[u32]>,
    source: Tensor,
    target: Tensor,
}

#[cube]
fn advance<T: Plain>(column: &mut ColumnLent<T>, at: usize) {
    column.values[at] += column.step;
}

#[cube(launch, address_type = "dynamic")]
fn table_kernel(table: &mut TableLent, #[comptime] broken: bool) {
    comptime!(assert!(!broken, "this kernel fails on purpose"));
    let at = ABSOLUTE_POS;
    if at < table.count {
        // No other unit sees this.
        table.floats.step += f32::cast_from(at);
        advance::<f32>(&mut table.floats, at);
        advance::<f16>(&mut table.halves, at);
        #[comptime]
        if let ComptimeOption::Some(longs) = &mut table.longs {
            advance::<i64>(longs, at);
        }
        table.lengths[at] = (table.floats.values.len() + table.nothing.len() + table.source.rows()) as u32;
    }
    if at < table.source.rows() {
        let value = table.source.get::<f32>(at, 1usize);
        table.target.set::<f32>(0usize, at, select(table.negate, -value, value));
    }
}

fn table(s: &Session) -> Table {
    let source = s.tensor(&[1.0, 2.0, 3.0, 4.0].map(bf16::from_f32), [2, 2]).unwrap();
    Table {
        count: 3,
        negate: true,
        floats: Column { step: 0.5, values: vec![10.0; 5] },
        halves: Column { step: f16::ONE, values: vec![f16::ONE; 3] },
        nothing: Vec::new(),
        longs: Some(Column { step: 1 << 40, values: vec![1, 2, 3] }),
        lengths: Box::new([0; 3]),
        source: source.transpose(0, 1).unwrap(),
        target: s.tensor(&[9.0f32; 3], [3]).unwrap().slice(0, 0..2).unwrap(),
    }
}

fn step(s: &Session, lent: &Lent<Table>, broken: bool) -> Result<()> {
    s.context().launch_on("step", Grid { cubes: 2, units: 2 }, |launch| {
        launch!(launch, table_kernel::launch, launch.lent_mut(lent)?, broken);
        Ok(())
    })
}

#[test]
fn a_mutable_loan_writes_back_slices_but_not_scalars() {
    for s in SESSIONS.iter() {
        let mut table = table(s);
        let loan = s.context().lend_mut(&mut table).unwrap();
        step(s, &loan, false).unwrap();
        step(s, &loan, false).unwrap();
        loan.end().unwrap();
        assert_eq!((table.floats.step, &table.floats.values[..]), (0.5, &[11.0, 13.0, 15.0, 10.0, 10.0][..]));
        assert_eq!(table.halves.values, [f16::from_f32(3.0); 3]);
        assert_eq!(table.longs.take().unwrap().values, [1, 2, 3].map(|start| start + (2 << 40)));
        assert_eq!(*table.lengths, [7; 3]);
        let whole = table.target.as_strided([3], [1], 0).unwrap();
        assert_eq!(whole.to_vec::<f32>().unwrap(), [-3.0, -4.0, 9.0]);

        // Without the option the kernel is another, and a dropped loan writes back too.
        table.negate = false;
        step(s, &s.context().lend_mut(&mut table).unwrap(), false).unwrap();
        assert_eq!(table.floats.values, [11.5, 14.5, 17.5, 10.0, 10.0]);
        assert_eq!(whole.to_vec::<f32>().unwrap(), [3.0, 4.0, 9.0]);
    }
}

#[test]
fn a_failure_leaves_the_host_value_as_it_was() {
    for s in SESSIONS.iter() {
        let mut table = table(s);
        let loan = s.context().lend_mut(&mut table).unwrap();
        step(s, &loan, false).unwrap();
        step(s, &loan, true).unwrap();
        assert!(loan.end().unwrap_err().to_string().contains("on purpose"));
        assert_eq!(table.floats.values, [10.0; 5]);
    }
}

#[test]
fn a_leaked_loan_never_touches_the_host() {
    for s in SESSIONS.iter() {
        let mut table = table(s);
        let loan = s.context().lend_mut(&mut table).unwrap();
        let lent = Lent::clone(&loan);
        std::mem::forget(loan);
        step(s, &lent, false).unwrap();
        table.halves.values = Vec::new();
        assert_eq!(table.target.to_vec::<f32>().unwrap(), [-3.0, -4.0]);
        assert_eq!(table.floats.values, [10.0; 5]);
    }
}

#[derive(Lend)]
struct Sums {
    out: Tensor,
}

#[cube(launch, address_type = "dynamic")]
fn sum_kernel(column: &ColumnRef<i32>, sums: &mut SumsLent) {
    let mut sum = column.step;
    for at in 0..column.values.len() {
        sum += column.values[at];
    }
    sums.out.set::<u32>(0usize, 0usize, sum as u32);
}

#[test]
fn a_loan_serves_the_launches_before_its_end_and_no_later_one() {
    for s in SESSIONS.iter() {
        let sum = |column: &Lent<Column<i32>>| {
            let out = s.empty([], DType::I32).unwrap();
            let sums = s.context().lend(Sums { out: out.clone() }).unwrap();
            let queued = s.context().launch_on("sum", Grid { cubes: 1, units: 1 }, |launch| {
                launch!(launch, sum_kernel::launch, launch.lent(column)?, launch.lent_mut(&sums)?);
                Ok(())
            });
            queued.map(|()| out).unwrap()
        };
        let column = Column { step: 1 << 30, values: vec![1, 2, 4] };
        let loan = s.context().lend_ref(&column).unwrap();
        let (lent, before) = (Lent::clone(&loan), sum(&loan));
        drop(loan);
        assert_eq!(before.to_vec::<i32>().unwrap(), [(1 << 30) + 7]);
        assert!(sum(&lent).to_vec::<i32>().unwrap_err().to_string().contains("loan has ended"));
    }
}

#[test]
fn what_cannot_be_written_safely_is_refused() {
    let s = &SESSIONS[0];
    let refusal = |table: Table| {
        s.context().lend(table).and_then(|lent| step(s, &lent, false)).unwrap_err().to_string()
    };
    let x = s.empty([2], DType::F32).unwrap();
    assert!(refusal(Table { source: x.clone(), target: x.clone(), ..table(s) }).contains("overlaps another"));
    assert!(
        refusal(Table { target: x.broadcast_to([2, 2]).unwrap(), ..table(s) }).contains("overlaps itself")
    );
    assert!(refusal(Table { count: usize::MAX, ..table(s) }).contains("limit"));
    assert!(refusal(table(&Session::named(s.backend()).unwrap())).contains("another session"));
    let shared = step(s, &s.context().lend_ref(&table(s)).unwrap(), false);
    assert!(shared.unwrap_err().to_string().contains("lent by `&`"));
}
