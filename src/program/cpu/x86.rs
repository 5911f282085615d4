//! The few x86-64 vector instructions that fused loops need, all of which share one layout.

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

    pub fn widest() -> Option<Self> {
        [Self::Avx512, Self::Avx].into_iter().find(|vectors| vectors.is_available())
    }
}

/// A loop is called with the addresses of its arrays in `rdi`, and its registers in `rsi`. `rcx`
/// counts bytes, up to `rdx`.
#[derive(Clone, Copy)]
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
const MASK_REGISTER: u8 = 1;

pub struct Assembler {
    pub bytes: Vec<u8>,
    pub vectors: Vectors,
    pub is_double: bool,
}

impl Assembler {
    /// A whole function, which repeats `body` for each vector, and at least once.
    pub fn function(&mut self, body: impl FnOnce(&mut Self)) {
        self.bytes.extend([0x31, 0xc9]); // xor ecx, ecx
        let start = self.bytes.len();
        body(self);
        let stride = if self.vectors == Vectors::Avx { 32 } else { 64 };
        self.bytes.extend([0x83, 0xc1, stride]); // add ecx, stride
        self.bytes.extend([0x39, 0xd1]); // cmp ecx, edx
        self.bytes.extend([0x0f, 0x82]); // jb start
        self.bytes.extend((start as i32 - (self.bytes.len() + 4) as i32).to_le_bytes());
        self.bytes.extend([0xc5, 0xf8, 0x77, 0xc3]); // vzeroupper; ret
    }

    pub fn load(&mut self, to: u8, from: Operand) {
        self.packed(0x10, to, 0, from);
    }

    pub fn store(&mut self, to: Operand, from: u8) {
        self.packed(0x11, from, 0, to);
    }

    pub fn arithmetic(&mut self, op: Arithmetic, to: u8, a: u8, b: Operand) {
        self.packed(op as u8, to, a, b);
    }

    /// Into that vector with AVX, and with AVX-512 into the mask register.
    pub fn compare(&mut self, comparison: Comparison, to: u8, a: u8, b: Operand) {
        self.packed(0xc2, if self.vectors == Vectors::Avx { to } else { MASK_REGISTER }, a, b);
        self.bytes.push(comparison as u8);
    }

    /// Makes sure that the vector of the last `compare` holds it.
    pub fn keep_comparison(&mut self, to: u8, all_set: Operand) {
        const ZEROING: u8 = 0x80;
        if self.vectors == Vectors::Avx512 {
            self.encode([1, self.is_double.into(), 0x10], ZEROING | MASK_REGISTER, to, 0, all_set);
        }
    }

    /// `value` where the vector `mask` is set with AVX, and the mask register with AVX-512.
    pub fn blend(&mut self, to: u8, mask: u8, otherwise: u8, value: Operand) {
        match self.vectors {
            Vectors::Avx => {
                self.encode([3, 1, 0x4a + u8::from(self.is_double)], 0, to, otherwise, value);
                self.bytes.push(mask << 4);
            }
            Vectors::Avx512 => self.encode([2, 1, 0x65], MASK_REGISTER, to, otherwise, value),
        }
    }

    fn packed(&mut self, opcode: u8, first: u8, second: u8, third: Operand) {
        self.encode([1, self.is_double.into(), opcode], 0, first, second, third);
    }

    /// With a three-byte VEX prefix, or an EVEX one. Both store the high bits of registers
    /// inverted.
    fn encode(
        &mut self,
        [map, prefix, opcode]: [u8; 3],
        masking: u8,
        first: u8,
        second: u8,
        third: Operand,
    ) {
        if let Operand::Array(k) = third {
            self.with_number(&[0x48, 0x8b, 0x87], 8 * k); // mov rax, [rdi + 8 k]
        }
        let last = if let Operand::Vector(vector) = third { vector } else { 0 };
        let high = (!first & 8) << 4 | 0x40 | (!last & 8) << 2 | map;
        let middle = (!second & 15) << 3 | 4 | prefix;
        let wide = u8::from(self.is_double) << 7;
        match self.vectors {
            Vectors::Avx => self.bytes.extend([0xc4, high, middle]),
            Vectors::Avx512 => {
                self.bytes.extend([0x62, high | 0x10, wide | middle, 0x48 | masking])
            }
        }
        let register = (first & 7) << 3;
        match third {
            Operand::Vector(_) => self.bytes.extend([opcode, 0xc0 | register | last & 7]),
            Operand::Fixed(offset) => self.with_number(&[opcode, 0x86 | register], offset),
            Operand::Moving(offset) => self.with_number(&[opcode, 0x84 | register, 0x0e], offset),
            Operand::Array(_) => self.bytes.extend([opcode, 0x04 | register, 0x08]),
        }
    }

    fn with_number(&mut self, start: &[u8], number: usize) {
        self.bytes.extend(start);
        self.bytes.extend(i32::try_from(number).expect("programs are small").to_le_bytes());
    }
}
