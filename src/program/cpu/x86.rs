//! The few x86-64 vector instructions that fused loops need, all of which share one layout.
//!
//! With AVX-512, each is issued twice, the second time for the next 64 bytes and in the upper half of
//! the registers. A neuron's step is a long chain, and two of them keep the processor busier.

/// Which vectors the code uses.
#[derive(Clone, Copy, PartialEq)]
pub enum Vectors {
    Avx,
    Avx512,
}

impl Vectors {
    pub fn is_available(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        return match self {
            Self::Avx => is_x86_feature_detected!("avx"),
            Self::Avx512 => is_x86_feature_detected!("avx512dq"),
        };
        #[cfg(not(target_arch = "x86_64"))]
        false
    }

    /// The registers of a vector, each as a vector that is the same in both issues.
    pub fn halves(self, vector: u8) -> impl Iterator<Item = u8> {
        let count = if self == Self::Avx { 1 } else { 2 };
        (0..count).map(move |half| (vector + 16 * half) | if count > 1 { ONE_REGISTER } else { 0 })
    }

    pub fn widest() -> Option<Self> {
        [Self::Avx512, Self::Avx].into_iter().find(|vectors| vectors.is_available())
    }
}

/// A loop is called with the addresses of its arrays in `rdi`, and its registers in `rsi`. `rcx`
/// counts bytes, up to `rdx`.
#[derive(Clone, Copy, PartialEq)]
pub enum Operand {
    Vector(u8),
    /// So many bytes from `rsi`, in every iteration.
    Fixed(usize),
    /// The same plus `rcx`.
    Moving(usize),
    /// `rcx` bytes into that array.
    Array(usize),
}

#[derive(Clone, Copy)]
pub enum Arithmetic {
    And = 0x54,
    Or = 0x56,
    Xor = 0x57,
    Add = 0x58,
    Mul = 0x59,
    Sub = 0x5c,
    /// The second where either is NaN, as is `Max`.
    Min = 0x5d,
    Div = 0x5e,
    Max = 0x5f,
}

#[derive(Clone, Copy)]
pub enum Comparison {
    Equal = 0,
    Less = 1,
    AtMost = 2,
    Unordered = 3,
    Unequal = 4,
}

/// Callers may use the vectors below this one, which is for a comparison that is used at once.
pub const MASK_VECTOR: u8 = 15;
/// The comparisons that AVX-512 can hold, each in two mask registers.
pub const MASKS: usize = 3;
const ZEROING: u8 = 0x80;
const ONE_REGISTER: u8 = 32;

/// An instruction, less its operands.
#[derive(Clone, Copy)]
struct Form {
    map: u8,
    prefix: u8,
    opcode: u8,
    /// With AVX-512.
    masking: u8,
    /// A last byte.
    suffix: Option<u8>,
}

const COMPARE: u8 = 0xc2;

/// The first of its two.
fn mask_register(mask: usize) -> u8 {
    1 + 2 * mask as u8
}

pub struct Assembler {
    pub bytes: Vec<u8>,
    pub vectors: Vectors,
    pub is_double: bool,
    /// Which of the `MASKS` is "the mask register".
    pub mask: usize,
}

impl Assembler {
    /// What follows is repeated for each vector, and at least once. Returns where it starts.
    pub fn start_loop(&mut self) -> usize {
        self.bytes.extend([0x31, 0xc9]); // xor ecx, ecx
        self.bytes.len()
    }

    /// The function ends with it.
    pub fn end_loop(&mut self, start: usize) {
        let stride = if self.vectors == Vectors::Avx { 32 } else { 128 };
        self.with_number(&[0x81, 0xc1], stride); // add ecx, stride
        self.bytes.extend([0x39, 0xd1]); // cmp ecx, edx
        self.bytes.extend([0x0f, 0x82]); // jb start
        self.bytes.extend((start as i32 - (self.bytes.len() + 4) as i32).to_le_bytes());
        self.bytes.extend([0xc5, 0xf8, 0x77, 0xc3]); // vzeroupper; ret
    }

    pub fn load(&mut self, to: u8, from: Operand) {
        self.encode(self.packed(0x10), to, None, from);
    }

    pub fn store(&mut self, to: Operand, from: u8) {
        self.encode(self.packed(0x11), from, None, to);
    }

    pub fn arithmetic(&mut self, op: Arithmetic, to: u8, a: u8, b: Operand) {
        self.encode(self.packed(op as u8), to, Some(a), b);
    }

    /// Into that vector with AVX, and with AVX-512 into the mask register.
    pub fn compare(&mut self, comparison: Comparison, to: u8, a: u8, b: Operand) {
        self.encode(
            Form { suffix: Some(comparison as u8), ..self.packed(COMPARE) },
            to,
            Some(a),
            b,
        );
    }

    /// With AVX-512, makes a vector of a mask.
    pub fn keep_mask(&mut self, mask: usize, to: u8, all_set: Operand) {
        let masking = ZEROING | mask_register(mask);
        self.encode(Form { masking, ..self.packed(0x10) }, to, None, all_set);
    }

    /// With AVX-512, the logic of two masks, into the mask register.
    pub fn combine_masks(&mut self, op: Arithmetic, a: usize, b: usize) {
        let opcode = match op {
            Arithmetic::And => 0x41,
            Arithmetic::Or => 0x45,
            _ => 0x47,
        };
        for half in 0..2 {
            let [to, a, b] = [self.mask, a, b].map(|mask| mask_register(mask) + half);
            self.bytes.extend([0xc5, 0x84 | (!a & 15) << 3, opcode, 0xc0 | to << 3 | b]);
        }
    }

    /// `value` where the vector `mask` is set with AVX, and the mask register with AVX-512.
    pub fn blend(&mut self, to: u8, mask: u8, otherwise: u8, value: Operand) {
        let (map, opcode, masking, suffix) = match self.vectors {
            Vectors::Avx => (3, 0x4a + u8::from(self.is_double), 0, Some(mask << 4)),
            Vectors::Avx512 => (2, 0x65, mask_register(self.mask), None),
        };
        self.encode(Form { map, prefix: 1, opcode, masking, suffix }, to, Some(otherwise), value);
    }

    fn packed(&self, opcode: u8) -> Form {
        Form { map: 1, prefix: self.is_double.into(), opcode, masking: 0, suffix: None }
    }

    /// With a three-byte VEX prefix, or an EVEX one. Both store the high bits of registers
    /// inverted.
    fn encode(&mut self, form: Form, first: u8, second: Option<u8>, third: Operand) {
        let (Form { map, prefix, opcode, masking, suffix }, is_wide) =
            (form, self.vectors == Vectors::Avx512);
        if let Operand::Array(k) = third {
            self.with_number(&[0x48, 0x8b, 0x87], 8 * k); // mov rax, [rdi + 8 k]
        }
        for half in 0..=u8::from(is_wide) {
            let own = |vector: u8| vector.checked_sub(ONE_REGISTER).unwrap_or(vector + 16 * half);
            let first = if is_wide && opcode == COMPARE {
                mask_register(self.mask) + half
            } else {
                own(first)
            };
            let second = second.map_or(0, own);
            let last = if let Operand::Vector(vector) = third { own(vector) } else { 0 };
            let high = (!first & 8) << 4 | (!last & 24) << 2 | map;
            let middle = (!second & 15) << 3 | 4 | prefix;
            if is_wide {
                let masking = if masking == 0 { 0 } else { masking + half };
                let middle = u8::from(self.is_double) << 7 | middle;
                self.bytes.extend([
                    0x62,
                    high | !first & 16,
                    middle,
                    0x40 | (!second & 16) >> 1 | masking,
                ]);
            } else {
                self.bytes.extend([0xc4, high, middle]);
            }
            let (register, further) = ((first & 7) << 3, 64 * usize::from(half));
            match third {
                Operand::Vector(_) => self.bytes.extend([opcode, 0xc0 | register | last & 7]),
                Operand::Fixed(offset) => self.with_number(&[opcode, 0x86 | register], offset),
                Operand::Moving(offset) => {
                    self.with_number(&[opcode, 0x84 | register, 0x0e], offset + further)
                }
                // One byte of displacement counts whole vectors.
                Operand::Array(_) => self.bytes.extend([opcode, 0x44 | register, 0x08, half]),
            }
            self.bytes.extend(suffix);
        }
    }

    fn with_number(&mut self, start: &[u8], number: usize) {
        self.bytes.extend(start);
        self.bytes.extend(i32::try_from(number).expect("programs are small").to_le_bytes());
    }
}
